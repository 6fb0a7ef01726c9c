//! Tests that what release 0.1.0 stored is still read whole, and still means the same.
//!
//! `tests/formats/1-records` has every kind of record with every field set, and is never changed.
//! A record may gain fields. It may not lose or rename one without a migration.

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::api::NodeResult;
use crate::bounds::budget::Breaker;
use crate::config::Router;
use crate::model::Node;
use crate::model::call::fingerprint;
use crate::model::order::{Order, Payload};
use crate::model::router::Nic;
use crate::nodes::Batch;
use crate::nodes::rules::job::Job;
use crate::nodes::rules::restart::Restarts;
use crate::nodes::rules::watchdog::Repairs;
use crate::routers::rules::astara;
use crate::routers::rules::compose::compose;
use crate::routers::rules::facts::{Named, Port, View};
use crate::routers::rules::goal::Goal;
use crate::routers::rules::inventory::Inventory;
use crate::routers::rules::record::Record;
use crate::routers::rules::slot::Slot;
use crate::time::Time;

const SQLITE: &str = include_str!("../../tests/formats/1-records/sqlite.jsonl");
const ETCD: &str = include_str!("../../tests/formats/1-records/etcd.jsonl");

fn rows(file: &str) -> impl Iterator<Item = Value> {
    file.lines().map(|line| serde_json::from_str(line).unwrap())
}

fn first_record(kind: &str) -> Value {
    rows(SQLITE).find(|row| row["kind"] == kind).unwrap()["json"].take()
}

fn parse<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

fn assert_keeps(old: &Value, new: &Value, path: &str) {
    match old {
        Value::Object(fields) => {
            for (name, value) in fields {
                let kept = new.get(name).unwrap_or_else(|| panic!("{path}.{name} is lost"));
                assert_keeps(value, kept, &format!("{path}.{name}"));
            }
        }
        _ => assert_eq!(old, new, "{path} has changed"),
    }
}

fn assert_round_trip<T: Serialize + DeserializeOwned>(row: &Value) {
    let path = format!("{} {}", row["kind"], row["key"]);
    let record: T = serde_json::from_value(row["json"].clone()).expect(&path);
    assert_keeps(&row["json"], &json!(record), &path);
}

/// The records of format 1, as the migrations leave them.
fn migrated() -> Vec<Value> {
    let text = |row: &Value, field: &str| row[field].as_str().unwrap().to_owned();
    let old =
        rows(SQLITE).map(|row| [text(&row, "kind"), text(&row, "key"), row["json"].to_string()]);
    let new = crate::store::migrate_records(old);
    let mut rows = Vec::from_iter(rows(SQLITE));
    for row in &mut rows {
        let new: Value =
            serde_json::from_str(&new[&(text(row, "kind"), text(row, "key"))]).unwrap();
        if let Some(batches) = row["json"].as_object_mut().and_then(|job| job.remove("batches")) {
            assert_eq!(json!([new["batch"], new["followers"][0]]), batches);
        }
        assert_keeps(&row["json"], &new, "the migration");
        row["json"] = new;
    }
    rows
}

#[test]
fn each_sqlite_record_is_written_back_the_same() {
    for row in migrated() {
        match (row["kind"].as_str().unwrap(), row["key"].as_str().unwrap()) {
            ("agent", "paused") => assert_round_trip::<bool>(&row),
            ("agent", "serial") => assert_round_trip::<(u64, u64)>(&row),
            ("agent", "last_write_failure") => assert_round_trip::<Time>(&row),
            ("agent", "restarts") => assert_round_trip::<Restarts>(&row),
            ("agent", "node_breaker" | "router_breaker") => assert_round_trip::<Breaker>(&row),
            ("batch", _) => assert_round_trip::<Batch>(&row),
            ("job", _) => assert_round_trip::<Job>(&row),
            ("payload", _) => assert_round_trip::<Payload>(&row),
            ("result", _) => assert_round_trip::<NodeResult>(&row),
            ("repair", _) => assert_round_trip::<Repairs>(&row),
            ("router", _) => assert_round_trip::<Record>(&row),
            other => panic!("no type reads {other:?}"),
        }
    }
}

#[test]
fn each_etcd_record_is_written_back_the_same() {
    for row in rows(ETCD) {
        // The breaker is stored under the empty name, which no router can have.
        if row["key"] == "/pointsman/group/records/" {
            assert_round_trip::<Breaker>(&row);
        } else {
            assert_round_trip::<Record>(&row);
        }
    }
}

/// A queued job is skipped if its node's claim differs from the stored one, and a retry has to give
/// the stored flags again.
#[test]
fn stored_words_that_are_compared_stay_the_same() {
    let node: Node = parse(json!({
        "uuid": "node", "provision_state": "active", "maintenance": false,
        "instance_uuid": "d8e91cc5-9c11-43b3-834d-7f993e7d5399",
    }));
    assert_eq!(json!(node.claim()), first_record("job")["before"]["owner"]);
    let payload: Payload = parse(first_record("payload"));
    let flags: Vec<_> = payload.flags().collect();
    assert_eq!(flags, ["--image", "--config-drive", "--rescue-password", "--steps"]);
}

/// If this changed, a repeated request would no longer join its queued job.
#[test]
fn the_fingerprint_of_a_request_stays_the_same() {
    let order: Order = parse(first_record("batch")["order"].take());
    let payload: Payload = parse(first_record("payload"));
    assert_eq!(fingerprint(&(order, payload, true)), 10_900_598_357_718_891_387);
}

/// If this changed, an upgrade would grant every router a new round of replugs.
#[test]
fn the_fingerprint_of_a_goal_stays_the_same() {
    let slots = [Slot::Port("a".into()), Slot::Network("b".into())];
    assert_eq!(fingerprint(&(slots, true, false)), 8_652_904_388_838_163_782);
}

/// If this changed, an upgrade would push to every guest again.
#[test]
fn the_fingerprint_of_a_pushed_document_stays_the_same() {
    let port = |id: &str, network: &str, device: &str, owner: &str, address: &str| -> Port {
        parse(json!({
            "id": id, "name": id, "mac_address": format!("mac-{id}"), "network_id": network,
            "project_id": "ours", "device_id": device, "device_owner": owner, "status": "ACTIVE",
            "revision_number": 1, "fixed_ips": [{"subnet_id": network, "ip_address": address}],
        }))
    };
    let ports = [
        port("mgmt", "oob", "vm", "compute:nova", "fd00::5"),
        port("gateway", "wan", "router", "network:router_gateway", "192.0.2.9"),
        port("inside", "lan", "router", "network:router_interface", "10.0.0.1"),
        port("tenant", "lan", "other-vm", "compute:nova", "10.0.0.7"),
    ];
    let network = |id| -> Named { parse(json!({"id": id, "name": id, "mtu": 1450})) };
    let subnet = |id: &str, cidr: &str, gateway: &str| {
        parse(json!({
            "id": id, "network_id": id, "cidr": cidr, "gateway_ip": gateway, "enable_dhcp": true,
            "dns_nameservers": ["192.0.2.53"],
            "host_routes": [{"destination": "10.9.0.0/16", "nexthop": "10.0.0.2"}],
        }))
    };
    let mut inventory = Inventory {
        ports: ports.iter().cloned().collect(),
        networks: ["oob", "wan", "lan"].into_iter().map(network).collect(),
        ..Inventory::default()
    };
    inventory.add_subnets(vec![
        subnet("oob", "fd00::/64", "fd00::1"),
        subnet("wan", "192.0.2.0/24", "192.0.2.1"),
        subnet("lan", "10.0.0.0/24", "10.0.0.1"),
    ]);
    inventory.add_floating_ips(parse(json!([{
        "id": "floating", "router_id": "router",
        "floating_ip_address": "192.0.2.77", "fixed_ip_address": "10.0.0.7",
    }])));
    let goal = Goal {
        server: Some("vm".into()),
        project: Some("ours".into()),
        slots: vec![
            Slot::Network("wan".into()),
            Slot::Network("lan".into()),
            Slot::Port("mgmt".into()),
        ],
        management: Some("mgmt".into()),
        neutron_router: Some("router".into()),
        ..Goal::default()
    };
    let router = Router { name: "edge".into(), ..Router::default() };
    let view = View { ports: ports.into_iter().map(Arc::new).collect(), ..View::default() };
    let nics = [Nic { mac: "mac-mgmt".into(), name: Some("ge0".into()), addresses: None }];
    let document = compose(&inventory, &router, &goal).unwrap().with_macs("edge", &view);
    let document = astara::render(&document, &nics);
    assert_eq!(fingerprint(&document), 1_547_829_023_455_065_199, "{document:#}");
}
