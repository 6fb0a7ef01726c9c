//! The process: its signals, socket, store and configuration. None of this depends on the back end.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::nodes::{Site, config, outcomes};
use crate::support::{Agent, Cloud, Options, Rule, http, real, wait_for};

#[test]
fn the_demo_shows_both_cures() {
    let report = Agent::new("").json("demo");
    assert_eq!(
        report["nodes"],
        json!({"requests_for_refused_node": 0, "state_of_refused_node": "available"})
    );
    assert_eq!(
        report["routers"],
        json!({"attaches_before_cooldown": 6, "attaches_in_cooldown": 0})
    );
}

#[test]
fn accepted_means_finished_signals_keep_the_queue_and_finish_the_call() {
    let mut site = Site::start(Options::default(), 4, "workers = 1\nmax_in_flight = 1");
    let gate = Arc::new(Mutex::new(()));
    let (closed, passage) = (gate.lock().unwrap(), Arc::clone(&gate));
    site.proxy.set_rule(move |it| {
        drop((it.method == "PUT").then(|| passage.lock()));
        Rule::Pass
    });
    site.agent.run("node deploy node-0000 node-0001 node-0002").exits(0);
    site.agent.until("status", |status| status["nodes"]["busy_workers"] == 1);

    // The one worker is blocked, and all of this works.
    site.agent.signal(Signal::SIGUSR1);
    wait_for("the status in the log", || site.agent.log().contains("\"queued\":2").then_some(()));
    site.agent.reload(&config(&site.proxy, "wrokers = 2"));
    site.agent
        .run("status")
        .says("pointsman.toml:6")
        .says("did you mean `workers`?")
        .says("1/1 workers busy");
    site.agent.reload(&config(&site.proxy, "workers = 1\nmax_in_flight = 1\nqueue = 1"));
    site.agent.run("node deploy node-0003").exits(75);

    site.agent.signal(Signal::SIGTERM);
    site.agent.until("status", |status| status["stopping"] == true);
    site.agent.run("node deploy node-0003").exits(69).says("stopping");
    drop(closed);
    assert_eq!(site.agent.ended(), Some(0));
    assert!(!site.agent.path("control.sock").exists());
    site.agent.run("status").exits(69);
    site.agent.run("history node-0000").exits(0).says("deploy: accepted");
    assert_eq!(site.changes("node-0001"), []);

    site.agent.launch(&[]);
    site.agent.until("batch show 1", |batch| outcomes(batch) == ["succeeded"; 3]);
    site.proxy.set_rule(|it| if it.method == "PUT" { Rule::Hang } else { Rule::Pass });
    site.agent.run("node deploy node-0003").exits(0);
    site.agent.until("status", |status| status["nodes"]["busy_workers"] == 1);
    site.agent.signal(Signal::SIGINT);
    site.agent.until("status", |status| status["stopping"] == true);
    site.agent.signal(Signal::SIGINT);
    assert_eq!(site.agent.ended(), Some(0));

    // A dry run lists the work, and leaves the state as it was.
    let state = || fs::read(site.agent.path("state/state.db-wal")).unwrap();
    let before = state();
    let mut dry = Agent::new("");
    dry.write(
        "pointsman.toml",
        &format!(
            "state_dir = {:?}\nsocket = 'control.sock'\n{}",
            site.agent.path("state"),
            config(&site.proxy, "")
        ),
    );
    dry.launch(&["--dry-run"]);
    dry.run("node undeploy node-0000").exits(0).says("planned");
    assert!(state() == before && site.changes("node-0000") == [Some(202)]);
}

#[test]
fn the_socket_and_the_state_belong_to_one_agent_and_one_user() {
    let mut agent = Agent::start("");
    let mode =
        |agent: &Agent, name| fs::metadata(agent.path(name)).unwrap().permissions().mode() & 0o777;
    assert_eq!(
        ["control.sock", "state", "state/state.db"].map(|name| mode(&agent, name)),
        [0o600, 0o700, 0o600]
    );
    agent.run("run").exits(1).says("another agent is using");
    agent.run("node list").exits(1).says("no [nodes] section");

    let mut rude = UnixStream::connect(agent.path("control.sock")).unwrap();
    rude.write_all(b"{\"hunter2\": \n").unwrap();
    let mut answer = String::new();
    rude.read_to_string(&mut answer).unwrap();
    assert!(answer.contains("cannot read the request") && !answer.contains("hunter2"), "{answer}");
    agent.run("status").exits(0);

    let group = nix::unistd::Group::from_gid(nix::unistd::getgid()).unwrap().unwrap().name;
    agent.configure(&format!("operator_group = '{group}'"));
    agent.crash();
    assert_eq!(mode(&agent, "control.sock"), 0o660);

    agent.signal(Signal::SIGTERM);
    agent.ended();
    agent.write("state/state.db", "this is not a database, and is longer than its header would be");
    agent.run("run").exits(1).says("state.db is damaged").says("untouched");
}

#[test]
fn bad_configuration_exits_78_with_the_file_the_line_and_the_cure() {
    let agent = Agent::new("[nodes]\nendpoint = 'http://127.0.0.1:1'\nqueue = 0");
    for command in ["run", "check"] {
        agent
            .run(command)
            .exits(78)
            .says("pointsman.toml:5: queue: write a whole number from 1 to");
    }
    assert_eq!(agent.run("check --json").json()["kind"], "config");
    agent.run("run --config nosuch.toml").exits(78).says("nosuch.toml");
    agent.run("node frobnicate").exits(2);
}

#[test]
fn it_starts_without_a_cloud_and_reports_to_systemd_and_prometheus() {
    let (absent, metrics) = (http::free_address(), http::free_address());
    let agent = Agent::new(&format!(
        "[metrics]\nlisten = '{metrics}'\n[nodes]\nendpoint = 'http://{absent}'\npoll_interval = '10ms'"
    ));
    let notify = agent.path("notify");
    let systemd = UnixDatagram::bind(&notify).unwrap();
    systemd.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    let mut agent = agent.with_env("NOTIFY_SOCKET", notify.to_str().unwrap());
    agent.launch(&[]);
    let next = || {
        let mut buffer = [0; 512];
        let size = systemd.recv(&mut buffer).unwrap();
        String::from_utf8_lossy(&buffer[..size]).into_owned()
    };
    assert_eq!(next(), "READY=1\n");
    assert!(next().starts_with("WATCHDOG=1\nSTATUS=running"));

    agent.until("metrics", |samples| {
        samples["pointsman_api_errors_total{service=\"baremetal\"}"].as_u64() > Some(5)
    });
    assert_eq!(agent.log().matches("will be tried again").count(), 1);
    agent.run("node deploy any").exits(69).says("nothing was changed");
    let get =
        |path| http::send("GET", &format!("http://{metrics}{path}"), &[], &Value::Null).status;
    assert_eq!(["/metrics", "/healthz", "/"].map(get), [200, 200, 404]);
    agent.run("metrics").says("pointsman_cloud_reachable{lane=\"nodes\"} 0");
}

#[test]
fn keystone_logins_by_application_credential_and_password_are_renewed() {
    let cloud = Cloud::start_with(&["--token-lifetime", "1s"]);
    let (id, secret) = cloud.application_credential("routers");
    let by_credential = [
        ("OS_AUTH_TYPE", "v3applicationcredential"),
        ("OS_APPLICATION_CREDENTIAL_ID", &id),
        ("OS_APPLICATION_CREDENTIAL_SECRET", &secret),
    ];
    let by_password = [
        ("OS_USERNAME", "routers"),
        ("OS_PASSWORD", cloud.password("routers")),
        ("OS_PROJECT_NAME", "routers"),
        ("OS_DOMAIN_NAME", "Default"),
    ];
    for login in [&by_credential[..], &by_password] {
        let agent = Agent::new("[routers]\ndiscover_tag = 'unused'\nsweep_interval = '400ms'")
            .with_env("RUST_LOG", "trace");
        let mut agent = login
            .iter()
            .fold(agent.with_env("OS_AUTH_URL", cloud.url("identity")), |agent, (name, value)| {
                agent.with_env(name, value)
            });
        agent.launch(&[]);
        // On the simulator, these outlast several tokens.
        agent.await_sweeps("routers", if real() { 1 } else { 6 });
        let checked =
            agent.run("check").exits(69).says(cloud.url("compute")).says("the tag unused");
        let told = agent.log() + &checked.out + &checked.err;
        assert!(!agent.log().contains("cannot be read"));
        assert!(!told.contains(&secret) && !told.contains(cloud.password("routers")));
    }
}

#[test]
fn output_that_cannot_be_written_is_an_error_unless_the_reader_has_left() {
    let agent = Agent::start("");
    let full_disk = fs::File::options().write(true).open("/dev/full").unwrap();
    let failed = agent.command(&["status", "--json"]).stdout(full_disk).output().unwrap();
    assert_eq!(failed.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&failed.stderr).contains("cannot write the output"));

    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert!(agent.command(&["status"]).stdout(writer).status().unwrap().success());
}

#[test]
fn good_news_is_true_reload_waits_and_exits_78_for_a_refused_file() {
    let nodes = "[nodes]\nendpoint = 'http://127.0.0.1:1'";
    let agent = Agent::start(nodes);
    agent.configure(&format!("{nodes}\nworkers = 7"));
    agent.run("reload").exits(0).says("reloaded");
    assert_eq!(agent.json("status")["nodes"]["workers"], 7);

    agent.configure(&format!("{nodes}\nwrokers = 8"));
    agent.run("reload").exits(78).says("wrokers");
    assert_eq!(agent.json("status")["nodes"]["workers"], 7);
    agent.run("metrics").says("pointsman_reload_failed 1");

    agent.configure(&format!("{nodes}\n[metrics]\nlisten = '127.0.0.1:1'"));
    agent.run("reload").exits(0).says("only at a restart");
}

#[test]
fn no_harm_unasked_a_restored_backup_starts_paused_and_status_says_why() {
    let mut agent = Agent::start("");
    let stop = |agent: &mut Agent| {
        agent.run("pause").exits(0);
        agent.run("resume").exits(0);
        agent.signal(Signal::SIGTERM);
        assert_eq!(agent.ended(), Some(0));
    };
    stop(&mut agent);
    let backup = fs::read(agent.path("state/state.db")).unwrap();
    agent.launch(&[]);
    assert_eq!(agent.json("status")["paused"], false);
    stop(&mut agent);
    fs::write(agent.path("state/state.db"), backup).unwrap();
    agent.launch(&[]);
    assert_eq!(agent.json("status")["paused"], true);
    agent.run("status").says("restored backup");
    agent.run("resume").exits(0);
    assert_eq!(agent.json("status")["attention"], json!([]));
}
