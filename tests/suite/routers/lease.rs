//! Two agents and a real etcd, which has to be in `PATH`.

use std::fs;
use std::process::{Child, Command};

use nix::sys::signal::Signal;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::rig::{Rig, Watch, declare};
use crate::support::http::free_address;
use crate::support::{Agent, Proxy, Router, Rule, text, wait_for};

/// It listens in the clear, and with TLS for clients that have a certificate.
struct Etcd {
    child: Child,
    folder: TempDir,
    plain: String,
    secure: String,
}

impl Etcd {
    fn start() -> Self {
        let folder = TempDir::new().unwrap();
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(rcgen::DnType::CommonName, "authority");
        let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let (params, key) =
            (CertificateParams::new(["127.0.0.1".into()]), KeyPair::generate().unwrap());
        let cert = params.unwrap().signed_by(&key, &authority).unwrap();
        for (name, pem) in
            [("ca", authority.pem()), ("cert", cert.pem()), ("key", key.serialize_pem())]
        {
            fs::write(folder.path().join(name), pem).unwrap();
        }
        let plain = format!("http://{}", free_address());
        let secure = format!("https://{}", free_address());
        let child = Command::new("etcd")
            .current_dir(&folder)
            .args(["--listen-peer-urls=http://127.0.0.1:0", "--client-cert-auth"])
            .args(["--cert-file=cert", "--key-file=key", "--trusted-ca-file=ca"])
            .args(["listen", "advertise"].map(|it| format!("--{it}-client-urls={plain},{secure}")))
            .stderr(fs::File::create(folder.path().join("log")).unwrap())
            .spawn()
            .expect("etcd is in PATH");
        let etcd = Self { child, folder, plain, secure };
        let log = || fs::read_to_string(etcd.folder.path().join("log")).unwrap();
        wait_for("etcd", || (log().matches("serving").count() >= 2).then_some(()));
        etcd
    }

    fn with_tls(&self) -> String {
        let [ca, cert, key] = ["ca", "cert", "key"].map(|name| self.folder.path().join(name));
        // The first endpoint is dead.
        format!(
            "endpoints = ['http://127.0.0.1:1', '{}']\ncacert = {ca:?}\ncert = {cert:?}\nkey = {key:?}",
            self.secure
        )
    }
}

impl Drop for Etcd {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

fn config(rig: &Rig, router: &Router, group: &str, way: &str) -> String {
    let declared = declare(router, &[&router.ports[0]]);
    rig.config(&format!(
        "request_timeout = 2\n[routers.lease]\ngroup = '{group}'\nttl = 8\n{way}{declared}"
    ))
}

fn lease_when(agent: &Agent, test: impl Fn(&Value) -> bool) {
    agent.until("status", |status| test(&status["routers"]["lease"]));
}

fn takes_over(agent: &Agent) {
    lease_when(agent, |it| it["held"] == true && it["waits_until"].is_null());
}

fn stands_by(agent: &Agent, holder: &Agent) {
    let pid = format!("(pid {})", holder.pid());
    lease_when(agent, |it| it["held"] == false && it["holder"].to_string().contains(&pid));
}

fn unplug(rig: &Rig, router: &Router) {
    let port = &router.ports[0];
    rig.by_hand(
        "DELETE",
        &format!("/servers/{}/os-interface/{}", router.server_id, port.id),
        Value::Null,
    );
    wait_for("the detach", || rig.holder(port).is_empty().then_some(()));
}

#[test]
#[ignore = "needs etcd"]
fn no_endless_loop_a_take_over_from_a_killed_holder_grants_no_fresh_budget() {
    let (etcd, (rig, [router, other])) = (Etcd::start(), Rig::new());
    rig.set_fault(&router.server_id, "attach", Some("fail"));
    // The last pass is charged, and the holder dies before it hears the answer.
    let (sent, server) = (std::sync::atomic::AtomicU8::new(0), router.server_id.clone());
    rig.nova.set_rule(move |it| {
        let is_attach = it.method == "POST" && it.path.contains(&server);
        if is_attach && sent.fetch_add(1, std::sync::atomic::Ordering::Relaxed) == 2 {
            Rule::Hang
        } else {
            Rule::Pass
        }
    });
    let settings = config(&rig, &router, "edge", &etcd.with_tls())
        .replace("request_timeout", "hotplug_timeout = 1\nrequest_timeout");
    let mut first = Agent::start(&settings);
    lease_when(&first, |it| it["held"] == true);
    let second = Agent::start(&settings);
    stands_by(&second, &first);
    second.run("router list").exits(1).says("stands by");
    second.run("check").exits(0).says(&format!("(pid {})", first.pid()));
    let elsewhere = Agent::start(&config(&rig, &other, "core", &etcd.with_tls()));

    wait_for("the last pass", || (rig.sent("POST", &router.server_id) == 3).then_some(()));
    first.signal(Signal::SIGKILL);
    takes_over(&second);
    let cooling = second.reaches(&router, "cooldown");
    second.idle();
    assert_eq!((&cooling["replugs"], rig.sent("POST", &router.server_id)), (&json!(3), 3));
    takes_over(&elsewhere);
    elsewhere.settles(&other, 2);

    // A stop hands the lease back, with the cooldown.
    first.crash();
    stands_by(&first, &second);
    second.signal(Signal::SIGTERM);
    takes_over(&first);
    assert!(second.log().contains("is over: the agent is stopping"), "{}", second.log());
    assert_eq!(first.reaches(&router, "cooldown")["cooldown_until"], cooling["cooldown_until"]);
    assert_eq!(rig.sent("POST", &router.server_id), 3);
}

#[test]
#[ignore = "needs etcd"]
fn a_holder_that_is_frozen_or_cut_off_starts_no_change() {
    let (etcd, (rig, [router])) = (Etcd::start(), Rig::new());
    let cable = Proxy::to(&etcd.plain);
    let mut first =
        Agent::start(&config(&rig, &router, "edge", &format!("endpoints = ['{}']", cable.url())));
    takes_over(&first);
    first.settles(&router, 2);
    let second = Agent::start(&config(&rig, &router, "edge", &etcd.with_tls()));
    stands_by(&second, &first);
    let is_call = |it: &&Value| it["event"] == "call" && text(&it["detail"]).ends_with("accepted");
    let calls =
        |agent: &Agent| agent.json("history").as_array().unwrap().iter().filter(is_call).count();

    cable.set_rule(|_| Rule::Hang);
    unplug(&rig, &router);
    first.run(&format!("router update {}", router.name)).exits(69);
    first.run(&format!("router reset {}", router.name)).exits(69).says("nothing was changed");
    takes_over(&second);
    second.settles(&router, 2);
    assert_eq!((calls(&first), calls(&second), rig.changes().len()), (1, 1, 2));
    cable.set_rule(|_| Rule::Pass);
    stands_by(&first, &second);

    // It thaws with a port to plug, and with no idea that its lease is gone. The new holder's
    // wait after its take-over leaves the port unplugged meanwhile.
    second.signal(Signal::SIGSTOP);
    unplug(&rig, &router);
    lease_when(&first, |it| it["held"] == true);
    second.signal(Signal::SIGCONT);
    stands_by(&second, &first);
    takes_over(&first);
    first.settles(&router, 2);
    assert_eq!((calls(&first), calls(&second), rig.changes().len()), (2, 1, 3));

    // Cut off, it still stops, and what it was told stays with the group.
    first.run(&format!("router debug {}", router.name)).exits(0);
    cable.set_rule(|_| Rule::Hang);
    first.signal(Signal::SIGTERM);
    assert_eq!(first.ended(), Some(0));
    takes_over(&second);
    second.reaches(&router, "debug");
}

#[test]
#[ignore = "needs etcd"]
fn no_harm_unasked_a_pause_moves_with_the_lease() {
    let (etcd, (rig, [router])) = (Etcd::start(), Rig::new());
    let settings = config(&rig, &router, "edge", &etcd.with_tls());
    let first = Agent::start(&settings);
    takes_over(&first);
    first.settles(&router, 2);
    let second = Agent::start(&settings);
    stands_by(&second, &first);
    second.run("pause").exits(1).says(&format!("(pid {})", first.pid()));
    first.run("pause").exits(0);
    first.signal(Signal::SIGTERM);
    unplug(&rig, &router);
    takes_over(&second);
    second.reaches_for(&router, "replug_vm", "paused; would attach");
    assert_eq!((&second.json("status")["paused"], rig.changes().len()), (&json!(true), 1));
    second.run("resume").exits(0);
    second.settles(&router, 2);
}
