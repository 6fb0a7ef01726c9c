//! Finding a firewall of the operator's that surely stops all traffic. In nftables, a packet that one
//! table drops is not saved by another, so no rule of ours could help.

/// The chains in `listing` that drop every new IPv4 connection. It has the first lines of each chain
/// on the `forward` hook, each in its table.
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
