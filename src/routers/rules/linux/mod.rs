//! Making a plain Linux guest the router: what it should have, what it has, and the difference.
//!
//! Only addresses, numbers and checked interface names reach a command.

mod firewall;
pub mod observed;
mod plan;
mod ruleset;
mod wanted;

pub use plan::{Plan, plan};

/// Marks what is ours in the guest: it is the protocol of our routes, and the number of the routing
/// table and the priority of the rule that keep the management path.
const MARK: &str = "213";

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
        let empty = "#routes4\n[]\n#routes6\n[]\n#sources4\n[]\n#sources6\n[]\n#forwarding";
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
