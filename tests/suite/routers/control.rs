//! Ways to keep the agent's hands off.

use serde_json::json;

use super::rig::{Rig, Watch, declare_all};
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
    run(&agent, "debug").exits(0);
    agent.run("resume").exits(0);
    agent.crash();
    agent.idle();
    run(&agent, "update").exits(1).says("router manage");
    assert_eq!(agent.reaches(&router, "debug")["replugs"], 0);
    rig.assert_untouched();

    run(&agent, "manage --wait").exits(0);
    assert_eq!(rig.holder(&router.ports[0]), router.server_id);
}
