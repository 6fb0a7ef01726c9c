//! Finding a firewall of the operator's that stops all traffic: by its rules where those are plain,
//! and otherwise by the traffic. In nftables, a packet that one table drops is not saved by another, so
//! no rule of ours could help.

/// Our table notes in these sets, by IP version, whether a TCP connection was lately offered to the
/// guest's firewall, and whether one has passed it. A pass is remembered for longer, so that it never
/// expires before its offer.
pub const SETS: &str = "\
set offered {\ntype nf_proto; flags dynamic,timeout; timeout 2m; size 4;\n}
set passed {\ntype nf_proto; flags dynamic,timeout; timeout 10m; size 4;\n}
";

const NEW_CONNECTION: &str = "tcp flags & (syn | ack) == syn";

/// The rule that notes in `set` each new connection between these NICs.
pub fn note(set: &str, from: &[&str], to: &[&str]) -> String {
    let [from, to] = [from, to].map(|nics| format!("{{ \"{}\" }}", nics.join("\", \"")));
    format!("iifname {from} oifname {to} {NEW_CONNECTION} update @{set} {{ meta nfproto }}")
}

/// The IP versions of which connections were offered and none has passed, by our table's `listing`.
/// This finds any firewall, whatever its rules and whichever tool has made them.
pub fn dropped_versions(listing: &str) -> Vec<&'static str> {
    let has = |set: &str, version: &str| {
        let rest = listing.split_once(&format!("set {set} {{")).map_or("", |(_, rest)| rest);
        rest.split('}').next().is_some_and(|body| body.contains(&version.to_lowercase()))
    };
    let versions = ["IPv4", "IPv6"].into_iter();
    versions.filter(|version| has("offered", version) && !has("passed", version)).collect()
}

/// The chains that drop every new IPv4 connection. `listing` has the first 50 lines of
/// `nft list chain` for each chain on the `forward` hook.
pub fn closed_chains(listing: &str) -> Vec<String> {
    let lines: Vec<&str> = listing.lines().map(str::trim).collect();
    let mut closed = Vec::new();
    for chain in lines.chunk_by(|_, next| !next.starts_with("table ")) {
        // A dormant table has a line of flags before its chain.
        if let [table, name, hook, rules @ ..] = chain
            && let Some(table) = heading(table, "table ")
            && let Some(name) = heading(name, "chain ")
            && (table.starts_with("ip ") || table.starts_with("inet "))
            && table != "inet pointsman"
            && drops_everything(hook, rules)
        {
            closed.push(format!("{table} {name}"));
        }
    }
    closed
}

fn heading<'a>(line: &'a str, keyword: &str) -> Option<&'a str> {
    line.strip_prefix(keyword)?.strip_suffix(" {")
}

/// False as soon as a rule may let something through, and if the listing breaks off.
fn drops_everything(hook: &str, rules: &[&str]) -> bool {
    for rule in rules {
        let words: Vec<&str> = rule.split(' ').collect();
        let words = match &words[..] {
            ["counter", "packets", _, "bytes", _, rest @ ..] => rest,
            all => all,
        };
        match words {
            ["}"] => return hook.contains("policy drop"),
            ["drop" | "reject", ..] => return true,
            ["ct", "state", "established" | "established,related" | "invalid", ..] => {}
            [.., "drop"] => {}
            _ => return false,
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn good_news_is_true_connections_that_are_offered_and_never_pass_show_a_firewall() {
        let set = |name: &str, versions: &[&str]| {
            let elements: Vec<_> = versions.iter().map(|it| format!("{it} expires 1m")).collect();
            match elements.join(",\n") {
                none if none.is_empty() => format!("set {name} {{\ntype nf_proto\n}}\n"),
                some => format!("set {name} {{\ntype nf_proto\nelements = {{ {some} }}\n}}\n"),
            }
        };
        let dropped = |offered, passed| {
            let rule = "chain postrouting {\nmeta nfproto ipv4 snat\n}";
            dropped_versions(&(set("offered", offered) + &set("passed", passed) + rule))
        };
        assert_eq!(dropped(&["ipv4"], &[]), ["IPv4"]);
        assert_eq!(dropped(&["ipv4", "ipv6"], &["ipv4"]), ["IPv6"]);
        assert!(dropped(&[], &[]).is_empty() && dropped(&[], &["ipv6"]).is_empty());
    }

    #[test]
    fn only_a_chain_that_surely_drops_everything_is_closed() {
        for (table, policy, rules, is_closed) in [
            ("inet filter {", "drop", "}", true),
            (
                "ip filter {",
                "drop",
                "ct state established,related accept\ntcp dport 25 drop\n}",
                true,
            ),
            (
                "ip filter {",
                "accept",
                "counter packets 3 bytes 9 reject with icmp host-prohibited\n}",
                true,
            ),
            ("inet filter {", "accept", "}", false),
            ("inet filter {", "drop", "iifname \"eth1\" accept\ndrop\n}", false),
            ("inet filter {", "drop", "ct state established,related,new accept\n}", false),
            ("inet filter {", "drop", "tcp dport 25 drop", false),
            ("inet filter {\nflags dormant", "drop", "}", false),
            ("bridge filter {", "drop", "}", false),
            ("inet pointsman {", "drop", "}", false),
        ] {
            let chain = format!(
                "table {table}\n chain out {{\ntype filter hook forward priority 0; policy {policy};\n{rules}\n"
            );
            let name = table.replace('{', "out");
            let expected = if is_closed { vec![name; 2] } else { Vec::new() };
            assert_eq!(closed_chains(&chain.repeat(2)), expected, "{chain}");
        }
    }
}
