//! Finding NICs in whatever a guest prints.

use serde_json::Value;

use crate::model::router::Nic;

/// The NICs in `ip -j link`, in the Astara appliance's list, or in any text that holds MACs.
pub fn nics(text: &str) -> Vec<Nic> {
    let json: Value =
        serde_json::from_slice(text.trim_start_matches('\u{feff}').as_bytes()).unwrap_or_default();
    let interfaces = json.get("interfaces").unwrap_or(&json).as_array().into_iter().flatten();
    let mut nics: Vec<(bool, Nic)> = interfaces.filter_map(interface).collect();
    if nics.is_empty() {
        return scan(text);
    }
    // A bridge or VLAN borrows the MAC of a NIC. The NIC comes first, and so gets the name.
    nics.sort_by_key(|(is_virtual, _)| *is_virtual);
    nics.into_iter().map(|(_, nic)| nic).collect()
}

fn interface(entry: &Value) -> Option<(bool, Nic)> {
    // A bond gives its members one MAC, and `permaddr` keeps each one's own.
    let mac = ["permaddr", "address", "lladdr"].iter().find_map(|key| mac(entry[key].as_str()?))?;
    let addresses = entry["addresses"]
        .as_array()
        .map(|all| all.iter().filter_map(Value::as_str).map(Into::into).collect());
    let is_virtual = entry["link"].is_string() || entry["linkinfo"]["info_kind"].is_string();
    Some((is_virtual, Nic { mac, name: entry["ifname"].as_str().map(Into::into), addresses }))
}

fn scan(text: &str) -> Vec<Nic> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && !":-.".contains(c));
    // A label may stick to the MAC, as in `hwaddr:fa:16:...`, and punctuation may follow it.
    let macs = words.filter_map(|word| {
        let word = word.trim_matches([':', '-', '.']);
        mac(word).or_else(|| {
            mac(word
                .split_once(':')
                .filter(|(label, _)| !label.chars().all(|c| c.is_ascii_hexdigit()))?
                .1)
        })
    });
    macs.map(|mac| Nic { mac, ..Nic::default() }).collect()
}

/// `fa:16:3e:0a:0b:0c` from that or `FA-16-3E-0A-0B-0C`, `fa:16:3e:a:b:c`, `fa16.3e0a.0b0c`,
/// `fa16-3e0a-0b0c` or `fa163e0a0b0c`.
fn mac(word: &str) -> Option<String> {
    let groups: Vec<&str> =
        word.split(word.chars().find(|c| ":-.".contains(*c)).unwrap_or(':')).collect();
    let widths = match groups.len() {
        6 => 1..=2,
        3 => 4..=4,
        2 => 6..=6,
        1 => 12..=12,
        _ => return None,
    };
    let is_hex = |group: &&str| {
        widths.contains(&group.len()) && group.bytes().all(|byte| byte.is_ascii_hexdigit())
    };
    let digits: String = groups
        .iter()
        .all(is_hex)
        .then(|| groups.iter().map(|group| format!("{group:0>2}")).collect())?;
    let digits = digits.to_lowercase();
    let pairs: Vec<&str> = (0..12).step_by(2).map(|at| &digits[at..at + 2]).collect();
    (!["000000000000", "ffffffffffff"].contains(&digits.as_str())).then(|| pairs.join(":"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAC: &str = "fa:16:3e:0a:0b:0c";

    #[test]
    fn finds_a_mac_in_each_usual_spelling() {
        for text in [
            "2: eth0: <UP> mtu 1500\r\n    link/ether fa:16:3e:0a:0b:0c brd ff:ff:ff:ff:ff:ff\r\n",
            "vtnet0: flags=8863\n\tether fa:16:3e:a:b:c\n\tinet6 fe80::f816:3eff:fe0a:b0c%vtnet0",
            "Physical Address. . . : FA-16-3E-0A-0B-0C",
            "Hardware is virtio, address is fa16.3e0a.0b0c.",
            "hwaddr:fa:16:3e:0a:0b:0c,lo=00:00:00:00:00:00",
            "FA163E0A0B0C at 12:34:56 on 2026-01-02",
            r#"{"nics": {"ddc8c326-da19-4969-be5b-87c750fc102a": "fa:16:3e:0a:0b:0c"}}"#,
        ] {
            let macs: Vec<_> = nics(text).into_iter().map(|nic| nic.mac).collect();
            assert_eq!(macs, [MAC], "{text}");
        }
    }

    #[test]
    fn reads_names_from_json_and_prefers_the_real_nic() {
        let link = r#"[{"ifname": "lo", "address": "00:00:00:00:00:00"},
            {"ifname": "eth0.5", "link": "eth0", "address": "fa:16:3e:0a:0b:0c"},
            {"ifname": "eth0", "address": "02:00:00:00:00:01", "permaddr": "FA:16:3E:0A:0B:0C"}]"#;
        assert_eq!(
            nics(link)[0],
            Nic { mac: MAC.into(), name: Some("eth0".into()), addresses: None }
        );
        let astara = r#"{"interfaces": [{"ifname": "ge0", "lladdr": "fa:16:3e:0a:0b:0c", "addresses": ["10.0.0.1/24"]}]}"#;
        assert_eq!(
            nics(astara),
            [Nic {
                mac: MAC.into(),
                name: Some("ge0".into()),
                addresses: Some(vec!["10.0.0.1/24".into()])
            }]
        );
    }
}
