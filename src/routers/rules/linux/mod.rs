//! Making a plain Linux guest the router: what it should have, what it has, and the difference.
//!
//! Only addresses, numbers and checked interface names reach a command.

mod addresses;
mod firewall;
mod management;
pub mod observed;
mod plan;
mod routes;
mod ruleset;
mod wanted;

pub use plan::{Plan, Warning, plan};

/// The routing table that holds all of our routes. The main table stays the guest's own.
const TABLE: &str = "214";
/// Release 0.2 kept its routes in the main table with this protocol, and a copy of the management
/// routes in the table of this number. A guest that it has configured is moved over.
const FORMER_MARK: &str = "213";

/// One difference between the guest and what is wanted.
#[derive(Clone, Debug, PartialEq)]
pub struct Fix {
    /// For the operator.
    pub problem: String,
    /// Shell lines, which may use the functions of [`Plan::script`].
    commands: String,
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::observed::Observed;
    use super::plan;

    fn guest(name: &str) -> Observed {
        let links = json!([{"ifname": name, "address": "mac", "flags": [], "mtu": 1500}]);
        let empty = "#routes4\n[]\n#routes6\n[]\n#rules4\n[]\n#rules6\n[]\n#forwarding";
        Observed::parse(&format!("Welcome\n#links\n{links}\n{empty}\n#ruleset\n#filters\n#end\n"))
            .unwrap()
    }

    fn document() -> Value {
        json!({
            "networks": [{
                "wan": true, "subnets": [{"gateway_ip": "10.0.0.1"}],
                "interface": {"lladdr": "mac", "addresses": ["10.0.0.2/24"]},
            }],
            "floating_ips": [{"floating_ip": "10.0.0.7", "fixed_ip": "10.1.0.7"}],
            "routing": {"routes": [{"destination": "10.9.0.0/16", "nexthop": "10.0.0.3"}]},
        })
    }

    #[test]
    fn only_addresses_and_plain_names_reach_the_script() {
        let script = plan(&document(), &guest("eth1")).script();
        assert!(script.contains("10.9.0.0/16 via 10.0.0.3 dev eth1"), "{script}");
        assert!(plan(&document(), &guest("eth 1")).fixes.is_empty());
        for field in [
            "/networks/0/subnets/0/gateway_ip",
            "/networks/0/interface/addresses/0",
            "/floating_ips/0/floating_ip",
            "/floating_ips/0/fixed_ip",
            "/routing/routes/0/destination",
            "/routing/routes/0/nexthop",
        ] {
            let mut document = document();
            *document.pointer_mut(field).unwrap() = json!("10.0.0.1; echo");
            let refused = plan(&document, &guest("eth1"));
            assert!(refused.fixes.is_empty() && refused.obstacles.len() == 1, "{field}");
        }
    }

    #[test]
    fn unknown_is_not_missing_an_answer_that_breaks_off_is_no_reading() {
        assert!(Observed::parse("#links\n[]\n").is_err());
    }
}
