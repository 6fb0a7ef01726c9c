//! Ways to keep the agent's hands off.

use serde_json::json;

use super::rig::{Rig, Watch, declare_all};
use crate::notify::{TO_FILE, told};
use crate::support::{Agent, text};

#[test]
fn no_harm_unasked_a_dry_run_a_pause_and_debug_change_nothing_across_restarts() {
    let (rig, [router]) = Rig::new();
    let mut agent = Agent::new(&rig.config(&declare_all([&router])));
    let run = |agent: &Agent, verb: &str| agent.run(&format!("router {verb} {}", router.name));
    agent.launch(&["--dry-run"]);
    let status = agent.until("status", |it| it["would_change"] != json!([]));
    let planned = format!("would attach {}", router.ports[0].name);
    assert_eq!(text(&status["would_change"][0]["message"]), planned);
    run(&agent, "rebuild").exits(1).says("dry run");
    agent.signal(nix::sys::signal::Signal::SIGTERM);
    assert_eq!(agent.ended(), Some(0));

    agent.configure(&rig.config(""));
    agent.launch(&[]);
    agent.run("pause").exits(0);
    agent.configure(&rig.config(&declare_all([&router])));
    agent.crash();
    agent.reaches_for(&router, "replug_vm", &format!("paused; {planned}"));
    agent.run("status").says(&format!("attach {}: {}", router.ports[0].name, router.name));
    run(&agent, "debug --reason CHG-7").exits(0);
    agent.run(&format!("history {}", router.name)).says("(reason: CHG-7)");
    agent.run("resume").exits(0);
    agent.crash();
    agent.idle();
    run(&agent, "update").exits(1).says("router manage");
    assert_eq!(agent.reaches(&router, "debug")["replugs"], 0);
    rig.assert_untouched();

    run(&agent, "manage --wait").exits(0);
    assert_eq!(rig.holder(&router.ports[0]), router.server_id);
}

#[test]
fn a_router_that_fails_round_after_round_is_told_once_and_cleared_once() {
    let (rig, [router]) = Rig::new();
    rig.set_fault(&router.server_id, "attach", Some("fail"));
    let settings = "retry_delay = '300ms'\ncooldown = '1s'\nmax_cooldown = '1s'";
    let routers = declare_all([&router]);
    let agent = rig.start(&format!("{settings}{routers}{TO_FILE}kinds = ['routers']"));
    assert_eq!(told(&agent, "new", "no_pci_slot")["subjects"], json!([router.name]));
    agent.when(&router, |shown| shown["failed_rounds"].as_u64() >= Some(3));
    rig.set_fault(&router.server_id, "attach", None);
    told(&agent, "cleared", "no_pci_slot");
    assert_eq!(agent.show(&router)["state"], "configured");
    let messages = std::fs::read_to_string(agent.path("told")).unwrap();
    assert_eq!(messages.lines().count(), 2, "{messages}");
}
