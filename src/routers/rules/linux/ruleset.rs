//! Our nftables table. It is replaced whole, in one transaction, and no other table is touched.

use super::{Fix, firewall};
use crate::call::fingerprint;

#[derive(Default)]
pub(super) struct Ruleset {
    pub prerouting: Vec<String>,
    pub forward: Vec<String>,
    pub forwarded: Vec<String>,
    pub postrouting: Vec<String>,
}

impl Ruleset {
    /// Each version of `nft` lists a rule in its own words, so a rule is known by its comment.
    fn text(&self) -> String {
        // The guest's own firewall runs between `forward` and `forwarded`.
        let chains = [
            ("prerouting", "nat", "prerouting", -100, &self.prerouting),
            ("forward", "filter", "forward", -1000, &self.forward),
            ("forwarded", "filter", "forward", 1000, &self.forwarded),
            ("postrouting", "nat", "postrouting", 100, &self.postrouting),
        ];
        let mut text = format!("table inet pointsman {{\n{}", firewall::SETS);
        for (name, kind, hook, priority, lines) in chains {
            if lines.is_empty() {
                continue;
            }
            text += &format!("chain {name} {{\n");
            text += &format!("type {kind} hook {hook} priority {priority}; policy accept;\n");
            for line in lines {
                text += &format!("{line} comment \"{:016x}\"\n", fingerprint(line));
            }
            text += "}\n";
        }
        text + "}\n"
    }

    /// `None` if the guest's `listing` is this ruleset.
    pub fn fix(&self, listing: &str) -> Option<Fix> {
        let text = self.text();
        if outline(listing) == outline(&text) {
            return None;
        }
        let how = if listing.is_empty() { "is missing" } else { "differs" };
        Some(Fix {
            problem: format!("the nftables table `inet pointsman` {how}"),
            commands: format!(
                "run nft -f - <<'END'\ntable inet pointsman\ndelete table inet pointsman\n{text}END"
            ),
        })
    }
}

/// The part of each line that `nft` lists as it was written. The sets, which come before the chains,
/// are left out: they change with the traffic, and cannot be deleted while a rule uses them.
fn outline(ruleset: &str) -> Vec<&str> {
    let lines = || ruleset.lines().map(str::trim).filter(|line| !line.is_empty());
    let head = lines().take_while(|line| !line.starts_with("set "));
    head.chain(lines().skip_while(|line| !line.starts_with("chain ")))
        .map(|line| {
            let tail = line.rsplit_once(" comment ").or_else(|| line.rsplit_once(" policy "));
            tail.map_or(line, |(_, tail)| tail)
        })
        .collect()
}
