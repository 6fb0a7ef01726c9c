//! A host that freezes the agent, limits its threads, or ends it while a command runs.

use std::fs;

use nix::sys::signal::Signal;

use super::World;
use crate::support::wait_for;

#[test]
fn a_frozen_agent_is_unreachable_and_does_not_act_on_the_request_later() {
    let world = World::start(1, "", "");
    world.agent.signal(Signal::SIGSTOP);
    let ran = world.agent.run("pause");
    world.agent.signal(Signal::SIGCONT);
    ran.exits(69).says("frozen");
    world.agent.run("node deploy node-0000 --wait").exits(0);
    assert_eq!(world.agent.json("status")["paused"], false);
}

/// Root is exempt from the limit on tasks. A limit on data leaves no room for more stacks either.
#[test]
fn a_shortage_of_threads_refuses_a_reload_and_gives_a_start_fewer_workers() {
    let mut world = World::start(2, "", "");
    // Root has no limit on threads, so a limit on their stacks stands in. The stacks are large, so that
    // the last one that fits leaves memory for everything else.
    world.agent.wrapper = vec!["env", "RUST_MIN_STACK=67108864", "prlimit", "--data=4000000000:"];
    world.agent.crash();
    world.agent.configure(&world.config("workers = 200", ""));
    world.agent.run("reload").exits(78).says("lower `workers`");
    world.agent.run("node deploy node-0000 --wait").exits(0);

    world.agent.crash();
    world.agent.run("status --check").exits(1).says("no lane has more than");
    world.agent.run("node deploy node-0001 --wait").exits(0);
}

#[test]
fn a_command_does_not_outlive_the_agent() {
    let hook = "[hooks.slow]\nbefore = ['sh', '-c', 'sleep 60 & echo $! > pid; wait']";
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        let mut world = World::start(1, hook, "");
        world.agent.run("node deploy node-0000 --hooks slow --yes").exits(0);
        let pid: u32 = wait_for("the hook", || {
            fs::read_to_string(world.agent.path("pid")).ok()?.trim().parse().ok()
        });
        world.agent.signal(signal);
        world.agent.ended();
        wait_for("the hook's end", || {
            fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default().is_empty().then_some(())
        });
    }
}
