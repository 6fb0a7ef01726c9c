mod stages;

use super::*;
use crate::model::Node;

/// One node in a rollout whose hooks drain it, and whose `--ready` looks for `v2`.
struct Scene {
    downtime: Downtime,
    tries: Tries,
    node: Node,
    settings: config::Nodes,
    now: Time,
}

fn checks() -> Checks {
    let probe = Probe { url: "http://node/".into(), text: Some("v2".into()) };
    Checks { asks_bmc: true, hooks: Some("site".into()), probe: Some(probe), ..Checks::default() }
}

impl Scene {
    fn new(verb: Verb, checks: Checks) -> Self {
        let mut settings = config::Nodes::default();
        settings.ready_timeout = Duration::from_mins(1);
        settings
            .hooks
            .insert("site".into(), toml::from_str("before = ['a']\nafter = ['b']").unwrap());
        let node = Node {
            provision_state: State::Active,
            power_state: Some("power on".into()),
            ..Node::default()
        };
        let now = Time::default();
        let mut downtime = Downtime::new(1, verb, "node", (&node).into(), checks, None, now);
        downtime.stage = Stage::AskingBmc;
        Self { downtime, tries: Tries::default(), node, settings, now }
    }

    /// Drained and changed, with its power just on.
    fn changed(verb: Verb, checks: Checks) -> Self {
        let mut scene = Self::new(verb, checks);
        scene.run(|_| TaskEnd::passed());
        assert_eq!(scene.downtime.stage, Stage::Changing);
        scene.downtime.end_job(
            Outcome::Succeeded.because("active"),
            (&scene.node).into(),
            true,
            scene.now,
        );
        scene
    }

    /// Goes on until only others can, and returns the tasks that it ran, without repeats.
    fn run(&mut self, mut answer: impl FnMut(&str) -> TaskEnd) -> String {
        let mut tasks = Vec::new();
        loop {
            self.now = self.now + Duration::from_millis(1);
            let seen = Some(Seen::found(&self.node, self.now, None));
            let facts =
                Facts { seen, has_other_job: false, settings: &self.settings, now: self.now };
            match self.downtime.next(&mut self.tries, facts) {
                Next::Wait => break,
                Next::WaitUntil(time) => self.now = time,
                Next::Read | Next::Moved => {}
                Next::Run(task, _) => {
                    self.downtime.start(&task, &self.settings);
                    tasks.push(match task {
                        Task::AskBmc => "bmc".into(),
                        Task::Mark => "mark".into(),
                        Task::CheckFirmware(_) => "firmware".into(),
                        Task::Probe(probe) => probe.text.unwrap_or("any".into()),
                        Task::Hook { hook, .. } => hook.to_string(),
                    });
                    let end = answer(tasks.last().unwrap());
                    self.downtime.end_task(
                        &mut self.tries,
                        end,
                        Duration::ZERO,
                        &self.settings,
                        self.now,
                    );
                }
            }
        }
        tasks.dedup();
        tasks.join(" ")
    }

    fn review(&mut self, is_sweep: bool) {
        self.downtime.told = Told::Everything;
        self.downtime.review(Seen::found(&self.node, self.now, None), false, is_sweep, self.now);
    }

    fn reason(&self) -> String {
        self.downtime.final_verdict().unwrap().reason
    }
}

fn failing(bad: &str) -> impl Fn(&str) -> TaskEnd {
    move |task| if task == bad { TaskEnd::failed("no") } else { TaskEnd::passed() }
}

#[test]
fn a_node_is_handed_back_only_after_its_new_system_has_answered() {
    assert_eq!(Scene::new(Verb::Rebuild, checks()).run(failing("")), "bmc before");
    let mut scene = Scene::changed(Verb::Rebuild, checks());
    assert_eq!(scene.run(failing("")), "v2 after");
    assert_eq!((scene.downtime.stage, scene.downtime.has_passed), (Stage::Over, true));
}

#[test]
fn no_harm_unasked_a_dead_bmc_leaves_the_node_serving_and_an_unchecked_one_goes_on() {
    let mut scene = Scene::new(Verb::Rebuild, checks());
    assert_eq!((scene.run(failing("bmc")).as_str(), scene.downtime.stage), ("bmc", Stage::Over));
    assert!(scene.reason().starts_with("its BMC does not answer"));
    let mut answers =
        [TaskEnd::Unclear("locked".into()), TaskEnd::Unchecked, TaskEnd::passed()].into_iter();
    assert_eq!(Scene::new(Verb::Rebuild, checks()).run(|_| answers.next().unwrap()), "bmc before");
}

#[test]
fn good_news_is_true_a_dead_system_stays_drained_until_a_check_passes() {
    let mut scene = Scene::changed(Verb::Rebuild, checks());
    assert_eq!(scene.run(failing("v2")), "v2");
    assert_eq!(scene.reason(), "it was not ready within 1m: no; the node stays drained");
    scene.review(false);
    assert_eq!(scene.run(failing("")), "");
    scene.review(true);
    assert_eq!((scene.run(failing("v2")).as_str(), scene.downtime.stage), ("v2", Stage::Failed));
    // A person has rebuilt it, so it need not run our version.
    scene.node.provision_updated_at = Some(scene.now);
    scene.review(false);
    assert_eq!((scene.run(failing("")).as_str(), scene.downtime.stage), ("any after", Stage::Over));
}

#[test]
fn no_endless_loop_a_failed_hook_is_not_repeated_unasked() {
    let mut scene = Scene::changed(Verb::Rebuild, checks());
    assert_eq!(scene.run(failing("after")), "v2 after");
    scene.review(true);
    assert_eq!(scene.run(failing("")), "");
    scene.downtime.may_be_mended = true;
    scene.review(false);
    assert_eq!(scene.run(failing("")), "after");
}

#[test]
fn good_news_is_true_after_a_soft_reboot_the_old_systems_answer_does_not_count() {
    let soft = || Checks { awaits_silence: true, ..checks() };
    let mut scene = Scene::changed(Verb::Reboot, soft());
    assert_eq!(scene.run(failing("")), "v2");
    assert!(scene.reason().contains("it has not restarted"));
    let mut answers = [TaskEnd::passed(), TaskEnd::failed("no")].into_iter();
    assert_eq!(
        Scene::changed(Verb::Reboot, soft()).run(|_| answers.next().unwrap_or(TaskEnd::passed())),
        "v2 after"
    );
}

#[test]
fn a_node_that_nothing_sees_boot_stays_down_for_the_boot_time() {
    let boot_time = Some(Duration::from_mins(5));
    let mut scene = Scene::changed(Verb::Reboot, Checks { probe: None, boot_time, ..checks() });
    let began = scene.now;
    assert!(scene.downtime.is_booting_unseen() && scene.downtime.is_down());
    assert_eq!(scene.run(failing("")), "after");
    assert!(Some(scene.now - began) >= boot_time);
}

#[test]
fn a_canary_is_checked_again_after_its_soak_which_a_clock_set_back_does_not_lengthen() {
    let mut scene =
        Scene::changed(Verb::Rebuild, Checks { soak: Some(Duration::from_mins(9)), ..checks() });
    assert_eq!(scene.run(failing("")), "v2 after v2");
    scene.downtime.stage = Stage::Soaking { since: scene.now };
    scene.downtime.rewind(Time::default());
    assert_eq!(scene.downtime.stage, Stage::Soaking { since: Time::default() });
    scene.node.maintenance = true;
    scene.run(failing(""));
    assert!(scene.reason().starts_with("in its soak, it is in maintenance"), "{}", scene.reason());
}

#[test]
fn the_next_rollout_inherits_the_drain_and_does_not_hand_back_a_node_that_it_has_not_mended() {
    let mut scene = Scene::changed(Verb::Rebuild, checks());
    scene.run(failing("v2"));
    let (left, earlier) = (Snapshot::from(&scene.node), Some(scene.downtime.clone()));
    scene.downtime = Downtime::new(
        2,
        Verb::Rebuild,
        "node",
        left.clone(),
        Checks::default(),
        earlier,
        scene.now,
    );
    assert!(scene.downtime.is_drained());
    scene.downtime.end_job(Outcome::Cancelled.because("cancelled"), left, false, scene.now);
    assert_eq!((scene.run(failing("")).as_str(), scene.downtime.stage), ("", Stage::Failed));
}

#[test]
fn good_news_is_true_a_cancelled_canary_is_still_soaked_unless_its_batch_has_stopped() {
    for (is_cancelled, tasks) in [(true, "v2 after v2"), (false, "v2 after")] {
        let soaked = Checks { soak: Some(Duration::from_mins(1)), ..checks() };
        let mut scene = Scene::changed(Verb::Rebuild, soaked);
        scene.downtime.is_cancelled = is_cancelled;
        scene.downtime.release(true);
        assert_eq!(scene.run(|_| TaskEnd::passed()), tasks);
    }
}

#[test]
fn unknown_is_not_missing_firmware_that_cannot_be_read_fails_the_check_and_is_not_installed_again()
{
    let firmware = Some([("bios".into(), "2".into())].into());
    let mut scene = Scene::changed(Verb::Service, Checks { firmware, probe: None, ..checks() });
    let began = scene.now;
    scene.run(|_| TaskEnd::Unclear("HTTP 403".into()));
    assert!(scene.reason().contains("its firmware versions cannot be read: HTTP 403"));
    assert!(scene.downtime.has_operated && scene.now - began > scene.settings.retry_deadline / 2);
}
