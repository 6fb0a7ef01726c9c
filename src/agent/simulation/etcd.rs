//! As much of etcd as the lease uses, on the virtual clock.

use std::collections::BTreeMap;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::time::Time;

struct Entry {
    value: Vec<u8>,
    created: u64,
    lease: u64,
}

#[derive(Default)]
pub struct Etcd {
    revision: u64,
    keys: BTreeMap<Vec<u8>, Entry>,
    /// Each lease's time to live, and its end.
    leases: BTreeMap<u64, (Duration, Time)>,
}

fn bytes(value: &Value) -> Vec<u8> {
    BASE64_STANDARD.decode(value.as_str().unwrap()).unwrap()
}

fn number(value: &Value) -> u64 {
    value.as_str().unwrap().parse().unwrap()
}

impl Etcd {
    /// The lease of the one key that has one, with its end.
    pub fn held(&self) -> Option<(u64, Time)> {
        self.keys.values().find_map(|entry| Some((entry.lease, self.leases.get(&entry.lease)?.1)))
    }

    pub fn answer(&mut self, path: &str, body: &Value, now: Time) -> Value {
        self.leases.retain(|_, (_, end)| *end > now);
        self.keys.retain(|_, entry| entry.lease == 0 || self.leases.contains_key(&entry.lease));
        self.revision += 1;
        let mut answer = match path {
            "/v3/kv/range" => self.range(body),
            "/v3/kv/txn" => json!({"succeeded": self.txn(body)}),
            "/v3/lease/grant" => {
                let ttl = Duration::from_secs(number(&body["TTL"]));
                self.leases.insert(self.revision, (ttl, now + ttl));
                json!({"ID": self.revision.to_string()})
            }
            "/v3/lease/keepalive" => match self.leases.get_mut(&number(&body["ID"])) {
                Some((ttl, end)) => {
                    *end = now + *ttl;
                    json!({"TTL": ttl.as_secs().to_string()})
                }
                None => json!({}),
            },
            "/v3/kv/lease/revoke" => {
                self.leases.remove(&number(&body["ID"]));
                json!({})
            }
            _ => panic!("etcd has no {path}"),
        };
        answer["header"] = json!({"revision": self.revision.to_string()});
        answer
    }

    fn range(&self, body: &Value) -> Value {
        let first = bytes(&body["key"]);
        let end = body.get("range_end").map_or([&first[..], &[0]].concat(), bytes);
        let pairs = self.keys.range(first..end).map(|(key, entry)| {
            json!({"key": BASE64_STANDARD.encode(key), "value": BASE64_STANDARD.encode(&entry.value)})
        });
        json!({"kvs": pairs.collect::<Value>()})
    }

    fn txn(&mut self, body: &Value) -> bool {
        let holds = |test: &Value| {
            let entry = self.keys.get(&bytes(&test["key"]));
            match test.get("create_revision") {
                Some(revision) => entry.map_or(0, |entry| entry.created) == number(revision),
                None => entry.is_some_and(|entry| entry.value < bytes(&test["value"])),
            }
        };
        if !body["compare"].as_array().unwrap().iter().all(holds) {
            return false;
        }
        for write in body["success"].as_array().unwrap() {
            let Some(put) = write.get("request_put") else {
                self.keys.remove(&bytes(&write["request_delete_range"]["key"]));
                continue;
            };
            let key = bytes(&put["key"]);
            let created = self.keys.get(&key).map_or(self.revision, |entry| entry.created);
            let entry =
                Entry { value: bytes(&put["value"]), created, lease: number(&put["lease"]) };
            self.keys.insert(key, entry);
        }
        true
    }
}
