//! The gate, with plain HTTP on both back ends and with the real clients on the real one.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::Command;
use std::sync::Arc;
use std::thread;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::nodes::{Site, config, outcomes};
use crate::support::http::free_address;
use crate::support::{Agent, Ironic, Options, Proxy, Ran, Rule, http, lab_script, text, wait_for};

const VERSION: (&str, &str) = ("x-openstack-ironic-api-version", "1.110");

fn provision(gate: SocketAddr, node: &str, body: Value) -> http::Answer {
    http::send("PUT", &format!("http://{gate}/v1/nodes/{node}/states/provision"), &[VERSION], &body)
}

/// Sends a deploy, and leaves its answer to be read.
pub fn call(gate: SocketAddr, node: &str) -> TcpStream {
    let body = r#"{"target": "active"}"#;
    let mut stream = TcpStream::connect(gate).unwrap();
    let head = format!(
        "PUT /v1/nodes/{node}/states/provision/ HTTP/1.1\r\nhost: gate\r\nconnection: close\r\n{}: {}",
        VERSION.0, VERSION.1
    );
    write!(
        stream,
        "{head}\r\ncontent-type: application/json\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    )
    .unwrap();
    stream
}

pub fn status_line(mut stream: impl Read) -> String {
    let mut line = [0; 12];
    stream.read_exact(&mut line).unwrap();
    String::from_utf8_lossy(&line).into()
}

pub fn await_line(agent: &Agent, waiting: usize) {
    agent.until("status", |status| status["nodes"]["gate"]["waiting"] == waiting);
}

fn puts(proxy: &Proxy, node: &str) -> usize {
    proxy.requests().iter().filter(|it| it.method == "PUT" && it.path.contains(node)).count()
}

#[test]
fn refused_means_unchanged_callers_wait_in_a_bounded_line_and_are_never_sent_late() {
    let gate = free_address();
    let mut site = Site::start(
        Options { max_limit: 3, ..Options::default() },
        5,
        &format!("max_in_flight = 1\n[gate]\nlisten = '{gate}'\nline = 1"),
    );
    let Site { agent, proxy, ironic, .. } = &site;
    site.occupy("node-0000");
    let leaves = call(gate, "node-0001");
    await_line(agent, 1);

    let refused = provision(gate, "node-0002", json!({"target": "active"}));
    assert_eq!((refused.status, refused.header("retry-after")), (503, "5"));
    assert!(refused.body.to_string().contains("lack of free conductor workers"));
    assert_eq!(provision(gate, "nosuch", json!({"target": "active"})).status, 404);
    let page = http::send("GET", &format!("http://{gate}/v1/nodes"), &[VERSION], &Value::Null).body;
    let root = http::send("GET", &format!("http://{gate}/"), &[], &Value::Null).body;
    for link in [&page["next"], &root["default_version"]["links"][0]["href"]] {
        assert!(text(link).starts_with(&format!("http://{gate}/v1/")), "{link}");
    }

    drop(leaves);
    await_line(agent, 0);
    ironic.patch("node-0002", "/name", "Rack_1~node-0002");
    let drive = "secret ".repeat(50_000);
    let stays = thread::spawn(move || {
        provision(
            gate,
            "Rack_1~node-0002",
            json!({"target": "active", "configdrive": {"user_data": drive}}),
        )
        .status
    });
    await_line(agent, 1);
    assert_eq!(provision(gate, "node-0000", json!({"target": "abort"})).status, 202);
    assert_eq!(stays.join().unwrap(), 202);
    ironic.wait_state("Rack_1~node-0002", "active");
    assert_eq!((puts(proxy, "node-0001"), puts(proxy, "node-0002")), (0, 1));
    agent
        .run("history")
        .says("provision: its caller had disconnected")
        .says("the line is full")
        .says("provision: accepted [req-");
    agent
        .run("metrics")
        .says("pointsman_gate_requests_total{kind=\"provision\",outcome=\"accepted\"} 1");

    // An undeploy that ends a wait shares the slot of that wait.
    site.occupy("node-0004");
    assert_eq!(provision(gate, "node-0004", json!({"target": "deleted"})).status, 202);

    agent.run("pause --wait").exits(0);
    let drained = call(gate, "node-0003");
    await_line(agent, 1);
    agent.signal(Signal::SIGTERM);
    assert_eq!(status_line(drained), "HTTP/1.1 503");
    assert_eq!(site.agent.ended(), Some(0));

    site.agent
        .configure(&config(&site.proxy, &format!("[gate]\nlisten = '{gate}'\nmax_wait = '100ms'")));
    site.agent.launch(&[]);
    assert_eq!(
        (status_line(call(gate, "node-0003")), puts(&site.proxy, "node-0003")),
        ("HTTP/1.1 503".into(), 0)
    );
}

#[test]
fn the_sick_do_not_starve_the_healthy_callers_and_jobs_take_turns_under_one_cap() {
    let gate = free_address();
    let site = Site::start(
        Options::default(),
        6,
        &format!("max_in_flight = 1\n[gate]\nlisten = '{gate}'"),
    );
    site.agent.run("pause").exits(0);
    site.agent.run("node deploy node-0000 node-0001 node-0002").exits(0);
    let callers = [3, 4, 5].map(|number| {
        let caller = call(gate, &site.nodes[number]);
        await_line(&site.agent, number - 2);
        caller
    });
    site.agent.run("resume").exits(0);
    assert_eq!(callers.map(status_line), ["HTTP/1.1 202"; 3]);
    site.agent.until("batch show 1", |batch| outcomes(batch) == ["succeeded"; 3]);
    let order = site.proxy.requests().into_iter().filter(|it| it.method == "PUT");
    let order: Vec<_> = order
        .map(|it| it.path.split("node-000").nth(1).map_or('j', |rest| rest.chars().next().unwrap()))
        .collect();
    assert_eq!(String::from_iter(order), "j3j4j5");
}

#[test]
fn the_sick_do_not_starve_the_healthy_power_and_tear_downs_pass_a_full_line_of_deploys() {
    let gate = free_address();
    let settings = format!("max_in_flight = 1\n[gate]\nlisten = '{gate}'\nline = 1");
    let site = Site::start(Options::default(), 6, &settings);
    let Site { agent, ironic, proxy, .. } = &site;
    agent.run("node deploy node-0003 node-0004 --wait").exits(0);
    site.occupy("node-0000");
    assert_eq!(agent.json("status")["attention"], json!([]));
    let deploy = call(gate, "node-0001");
    await_line(agent, 1);
    agent.run("status").says("its line is full");

    // The tear-downs fill their share with cleanings that wait, which holds up no power change.
    for node in ["node-0003", "node-0004"] {
        ironic.patch(node, "/driver_info/lab_clean", "wait");
        assert_eq!(provision(gate, node, json!({"target": "deleted"})).status, 202);
        ironic.wait_state(node, "clean wait");
    }
    let power = format!("http://{gate}/v1/nodes/node-0002/states/power");
    assert_eq!(http::send("PUT", &power, &[VERSION], &json!({"target": "rebooting"})).status, 202);
    assert_eq!(puts(proxy, "node-0001"), 0);

    // A refusal is still reported once the line is empty.
    assert_eq!(provision(gate, "node-0002", json!({"target": "active"})).status, 503);
    drop(deploy);
    await_line(agent, 0);
    assert_eq!(agent.json("status")["attention"][0]["kind"], "gate_full");
}

#[test]
fn the_sick_do_not_starve_the_healthy_hanging_reads_hold_up_no_other_kind_of_request() {
    let gate = free_address();
    let site = Site::start(Options::default(), 2, &format!("[gate]\nlisten = '{gate}'"));
    let is_slow =
        |path: &str| ["boot_device", "ports", "validate"].iter().any(|end| path.ends_with(end));
    site.proxy.set_rule(move |call| if is_slow(&call.path) { Rule::Hang } else { Rule::Pass });
    let hang = |path: &str| {
        let readers = [(); 5].map(|()| {
            let mut stream = TcpStream::connect(gate).unwrap();
            write!(stream, "GET {path} HTTP/1.1\r\n\r\n").unwrap();
            stream
        });
        wait_for("three reads to hang", || {
            let requests = site.proxy.requests();
            (requests.iter().filter(|call| call.path == path).count() == 3).then_some(())
        });
        readers
    };

    let _bmc_readers = hang("/v1/nodes/node-0000/management/boot_device");
    let node = format!("http://{gate}/v1/nodes/node-0001");
    let patch = json!([{"op": "add", "path": "/extra/rack", "value": "4"}]);
    assert_eq!(http::send("GET", &node, &[VERSION], &Value::Null).status, 200);
    assert_eq!(http::send("PATCH", &node, &[VERSION], &patch).status, 200);
    assert_eq!(provision(gate, "node-0001", json!({"target": "active"})).status, 202);

    site.occupy("node-0000");
    let _list_readers = hang("/v1/ports");
    let _validators = hang("/v1/nodes/node-0001/validate");
    for (method, path) in [("GET", "/v1/lookup"), ("POST", "/v1/heartbeat/node-0000")] {
        http::send(method, &format!("http://{gate}{path}"), &[VERSION], &Value::Null);
        assert!(site.proxy.requests().iter().any(|call| call.path == path), "{path}");
    }
    assert_eq!(provision(gate, "node-0000", json!({"target": "abort"})).status, 202);
}

#[test]
fn long_headers_pass_and_links_keep_the_prefix_of_a_proxy_in_front() {
    let gate = free_address();
    let site = Site::start(Options::default(), 1, &format!("[gate]\nlisten = '{gate}'"));
    let link = |header: (&str, &str)| {
        let root = http::send("GET", &format!("http://{gate}/"), &[header], &Value::Null).body;
        text(&root["default_version"]["links"][0]["href"]).to_owned()
    };
    let plain = format!("http://{gate}/v1/");
    assert_eq!(link(("x-forwarded-prefix", "/metal/")), format!("http://{gate}/metal/v1/"));
    assert_eq!(link(("x-forwarded-prefix", "/a\"b")), plain);

    // The simulator takes less than the gate does, so the proxy answers in its place.
    site.proxy.set_rule(|_| Rule::Answer(200, json!({})));
    let mut stream = TcpStream::connect(gate).unwrap();
    write!(stream, "GET / HTTP/1.1\r\nx-padding: {}\r\n\r\n", "x".repeat(20_000)).unwrap();
    assert_eq!(status_line(stream), "HTTP/1.1 200");
}

#[test]
fn secrets_stay_put_the_gate_lends_no_credentials_and_speaks_tls() {
    let ironic = Ironic::start(Options { http_basic: true, ..Options::default() });
    ironic.seed(1);
    let (gate, pair) =
        (free_address(), rcgen::generate_simple_self_signed(["localhost".into()]).unwrap());
    let mut agent = Agent::new(&format!(
        "[nodes]\n[gate]\nlisten = '{gate}'\ncert = 'cert.pem'\nkey = 'key.pem'"
    ));
    agent = agent.with_basic_login(&ironic, Ironic::PASSWORD);
    agent.run("run").exits(78).says("cert.pem");
    agent.write("cert.pem", &pair.cert.pem());
    agent.write("key.pem", &pair.signing_key.serialize_pem());
    agent.launch(&[]);

    let mut roots = rustls::RootCertStore::empty();
    roots.add(pair.cert.der().clone()).unwrap();
    let trust = Arc::new(
        rustls::ClientConfig::builder_with_provider(
            rustls::crypto::aws_lc_rs::default_provider().into(),
        )
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth(),
    );
    let send = |request: &str| {
        let tls =
            rustls::ClientConnection::new(Arc::clone(&trust), "localhost".try_into().unwrap())
                .unwrap();
        let mut stream = rustls::StreamOwned::new(tls, TcpStream::connect(gate).unwrap());
        write!(stream, "{request} HTTP/1.1\r\nhost: localhost\r\n\r\n").unwrap();
        status_line(stream)
    };
    assert_eq!(
        ["GET /", "GET /v1/nodes", "PUT /v1/nodes/node-0000/states/power"].map(send),
        ["HTTP/1.1 200", "HTTP/1.1 401", "HTTP/1.1 401"]
    );
    assert_eq!(agent.json("history"), json!([]));
    agent.configure("[nodes]\n[gate]\nlisten = '0.0.0.0:6386'");
    agent.run("check").exits(0).says("without TLS");
}

/// The `baremetal` command, against `endpoint`.
fn baremetal(endpoint: &str, password: &str, line: &str) -> Command {
    let mut command = Command::new(lab_script("clients"));
    command
        .args(["baremetal", "--max-retries", "0"])
        .args(line.split(' '))
        .env("OS_ENDPOINT", endpoint)
        .env("no_proxy", "127.0.0.1");
    command
        .env_remove("OS_CLOUD")
        .env("OS_AUTH_TYPE", "http_basic")
        .env("OS_USERNAME", Ironic::USER)
        .env("OS_PASSWORD", password);
    command
}

#[test]
#[ignore = "needs the real lab"]
fn we_never_flood_the_conductor_with_a_hundred_threads_of_openstacksdk() {
    let ironic = Ironic::start(Options { workers: 40, deploy_delay: 1, ..Options::default() });
    let (nodes, gate) = (ironic.seed(101), free_address());
    let _agent = Agent::start(&format!(
        "[nodes]\nironic_conf = {:?}\n[gate]\nlisten = '{gate}'",
        ironic.conf()
    ));
    let mut sdk = Command::new(lab_script("clients"));
    sdk.args(["python", &lab_script("sdk_deploy.py"), &format!("http://{gate}"), "100"])
        .args(&nodes[..100])
        .env("no_proxy", "127.0.0.1");
    Ran::from(sdk.output().unwrap()).exits(0).says("100 of 100 active");
    assert_eq!(ironic.provision(&nodes[100], "active").0, 202);
}

#[test]
#[ignore = "needs the real lab"]
fn refused_means_unchanged_for_the_baremetal_command_which_sees_no_other_difference() {
    let ironic = Ironic::start(Options { http_basic: true, max_limit: 2, ..Options::default() });
    ironic.seed(5);
    let gate = free_address();
    let (url, mut agent) = (
        format!("http://{gate}"),
        Agent::new(&format!(
            "[nodes]\nmax_in_flight = 1\n[gate]\nlisten = '{gate}'\nline = 1\nmax_wait = '5m'"
        )),
    );
    agent = agent.with_basic_login(&ironic, Ironic::PASSWORD);
    agent.launch(&[]);
    let run = |endpoint: &str, password, line: &str| {
        Ran::from(baremetal(endpoint, password, line).output().unwrap())
    };
    let gated = |line: &str| run(&url, Ironic::PASSWORD, line);

    let id = "11111111-2222-4333-8444-555555555555";
    let tour = |endpoint| {
        let stops = [
            (
                Ironic::PASSWORD,
                format!(
                    "node create --driver fake-hardware --name tour --uuid {id} -c name -c provision_state"
                ),
            ),
            (Ironic::PASSWORD, "node set tour --extra rack=4".into()),
            (
                Ironic::PASSWORD,
                format!("port create 52:54:00:00:00:01 --node {id} -c address -c node_uuid"),
            ),
            (Ironic::PASSWORD, "node maintenance set tour --reason test".into()),
            (Ironic::PASSWORD, "node list --limit 0 --fields name extra maintenance".into()),
            (Ironic::PASSWORD, "node undeploy tour".into()),
            ("wrong", "node list".into()),
            (Ironic::PASSWORD, "node delete tour".into()),
        ];
        stops
            .map(|(password, line)| run(endpoint, password, &line))
            .map(|ran| (ran.code, ran.out + ran.err.split("(Request-ID: req-").next().unwrap()))
    };
    let direct = tour(ironic.url());
    assert_eq!(direct.clone().map(|(code, _)| code), [0, 0, 0, 0, 0, 1, 1, 0], "{direct:#?}");
    assert!(direct[4].1.contains("node-0004") && direct[4].1.contains("rack"));
    assert_eq!(tour(&url), direct);

    agent.run("node deploy node-0004 --wait").exits(0);
    ironic.patch("node-0000", "/driver_info/lab_deploy", "wait");
    gated("node deploy node-0000").exits(0);
    let mut waits = baremetal(&url, Ironic::PASSWORD, "node deploy node-0001").spawn().unwrap();
    await_line(&agent, 1);
    gated("node deploy node-0002").exits(1).says("lack of free conductor workers");
    assert_eq!(gated("node show node-0002 -f value -c provision_state").out, "available\n");
    gated("node undeploy node-0004").exits(0);
    gated("node abort node-0000").exits(0);
    assert!(waits.wait().unwrap().success());
    for line in ["node deploy node-0002", "node delete node-0003"] {
        gated(line).exits(0);
    }
    ironic.wait_state("node-0002", "active");
    ironic.wait_state("node-0004", "available");
}
