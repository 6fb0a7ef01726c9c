//! What needs a virtual clock. The contract suite covers the rest.

use serde_json::{Value, json};

use super::*;

struct Client {
    sim: Sim,
    now: Time,
    token: String,
}

impl Client {
    fn new(settings: Settings) -> Self {
        let mut client = Self { sim: Sim::new(settings), now: Time::default(), token: "".into() };
        let login = json!({"auth": {
            "identity": {"password": {"user": {"name": "routers", "password": "routers-password"}}},
            "scope": {"project": {"name": "routers", "domain": {"id": "default"}}},
        }});
        let response = client.call("POST", "/identity/v3/auth/tokens", &login).response;
        client.token = response.headers()["x-subject-token"].to_str().unwrap().into();
        client
    }

    fn call(&mut self, method: &str, path: &str, body: &Value) -> Answer {
        let request = ureq::http::Request::builder()
            .method(method)
            .uri(path)
            .header("x-auth-token", &self.token)
            .header("x-openstack-ironic-api-version", "1.110");
        self.sim.handle(&request.body(body.to_string().into()).unwrap(), self.now)
    }

    fn status(&mut self, method: &str, path: &str, body: &Value) -> u16 {
        self.call(method, path, body).response.status().as_u16()
    }

    fn get(&mut self, path: &str) -> Value {
        serde_json::from_slice(self.call("GET", path, &Value::Null).response.body()).unwrap()
    }

    fn deploy(&mut self, node: &str) -> u16 {
        let path = format!("/baremetal/v1/nodes/{node}/states/provision");
        self.status("PUT", &path, &json!({"target": "active"}))
    }

    fn wait(&mut self, millis: u64) {
        self.now = self.now + Duration::from_millis(millis);
    }
}

#[test]
fn the_seed_decides_every_answer() {
    let run = |seed| {
        let mut client = Client::new(Settings { seed, ..Settings::default() });
        client.sim.seed_nodes(3);
        client.sim.seed_routers("routers", 3, client.now);
        ["/baremetal/v1/nodes", "/network/v2.0/ports"].map(|path| client.get(path))
    };
    assert_eq!(run(1), run(1));
    assert_ne!(run(1), run(2));
}

#[test]
fn steady_work_jams_the_pool_only_above_four_fifths() {
    for (in_flight, jams) in [(25, false), (32, true)] {
        let mut client = Client::new(Settings { workers: 40, ..Settings::default() });
        for node in client.sim.seed_nodes(200) {
            client.deploy(&node);
            client.now = client.now + Settings::default().deploy_time / in_flight;
        }
        client.wait(3_600_000);
        assert_eq!(client.sim.jammed(), jams, "{in_flight} in flight");
    }
}

#[test]
fn a_wait_times_out_except_in_maintenance() {
    let mut client = Client::new(Settings::default());
    let node =
        json!({"name": "n", "driver": "fake-hardware", "driver_info": {"lab_deploy": "wait"}});
    client.call("POST", "/baremetal/v1/nodes", &node);
    for verb in ["manage", "provide", "active"] {
        client.call("PUT", "/baremetal/v1/nodes/n/states/provision", &json!({"target": verb}));
        client.wait(1000);
    }
    for (method, state) in [("PUT", "wait call-back"), ("DELETE", "deploy failed")] {
        client.call(method, "/baremetal/v1/nodes/n/maintenance", &json!({}));
        client.wait(3_600_000);
        assert_eq!(client.get("/baremetal/v1/nodes/n")["provision_state"], state);
    }
}

#[test]
fn a_token_expires() {
    let mut client = Client::new(Settings::default());
    for status in [200, 401] {
        client.wait(3_599_000);
        assert_eq!(client.status("GET", "/network/v2.0/ports", &Value::Null), status);
    }
}

#[test]
fn still_in_use_can_be_a_400_and_is_logged() {
    let mut client = Client::new(Settings { in_use_is_400: true, ..Settings::default() });
    let router = client.sim.seed_routers("routers", 1, client.now).unwrap().remove(0);
    let path = format!("/compute/v2.1/servers/{}/os-interface", router.server_id);
    client.call("POST", &path, &json!({"interfaceAttachment": {"port_id": router.management.id}}));
    let log: Vec<_> = client.sim.log().iter().map(|it| (&it.path, &it.detail, it.status)).collect();
    assert_eq!(log, [(&path, &router.management.id, 400)]);
}

#[test]
fn a_delete_needs_no_host_once_nova_knows_that_it_is_down() {
    let mut client = Client::new(Settings::default());
    let router = client.sim.seed_routers("routers", 1, client.now).unwrap().remove(0);
    let path = format!("/compute/v2.1/servers/{}", router.server_id);
    client.sim.stop_compute(client.now);
    for status in [200, 404] {
        assert_eq!(client.status("DELETE", &path, &Value::Null), 204);
        client.wait(60_000);
        assert_eq!(client.status("GET", &path, &Value::Null), status);
    }
}
