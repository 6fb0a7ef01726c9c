//! A replacement, from its charge to the new VM's boot.

use super::*;

impl Scene {
    fn showing(&mut self, status: Option<&str>) -> &mut Self {
        self.view.server = status.map(|status| Server { status: status.into(), ..server() }.into());
        let device = if status.is_some_and(|it| it != "ERROR") { "vm" } else { "" };
        self.view.ports = self.view.ports.iter().map(|it| port(&it.id, device).into()).collect();
        self
    }

    /// The reboot has not helped, and the stop is about to be sent.
    fn condemned() -> Self {
        let mut it = Self::new().overdue(Escalate::Replace);
        it.record.reboots = 1;
        assert_eq!((it.examine(), it.record.boots), (Next::Call(Change::Stop), 1));
        it
    }

    /// The new VM has been asked for.
    fn reborn(mut self) -> Self {
        assert_eq!(
            self.showing(Some("SHUTOFF")).call(Ok(Receipt::default())),
            Change::DeleteServer
        );
        let created = self.showing(None).call(Ok(Receipt::default()));
        assert!(matches!(created, Change::CreateServer { .. }), "{created}");
        self
    }
}

#[test]
fn no_endless_loop_a_replacement_is_charged_once_and_even_if_it_is_given_up() {
    assert_eq!(Scene::condemned().reborn().record.boots, 1);
    let mut it = Scene::condemned();
    it.record.called(&it.spec, &Change::Stop, &refusal(409, "no"), it.now);
    it.rests(State::Cooldown, "the stop was refused");
    assert_eq!((it.record.boots, &it.record.blueprint), (1, &None));
}

#[test]
fn no_harm_unasked_a_pause_lets_a_replacement_finish_and_nothing_else_begin() {
    assert_eq!(Scene { paused: true, ..Scene::condemned() }.reborn().record.boots, 1);
    let mut it = Scene { paused: true, ..Scene::condemned() }.with(port("wan", ""));
    it.record.end_cooldowns(it.now);
    it.record.called(&it.spec, &Change::Stop, &refusal(409, "no"), it.now);
    it.now = it.now + it.rules.retry_delay;
    it.rests(State::ReplugVm, "paused; would attach wan");
}

#[test]
fn a_new_vm_is_replaced_if_it_ends_in_error_and_left_alone_if_it_builds_for_ever() {
    let mut it = Scene::condemned().reborn();
    it.showing(Some("BUILD")).rests(State::Replacing, "waiting for the server to boot");
    it.now = it.now + it.rules.boot_timeout;
    it.rests(State::Blocked, "no boot within boot_timeout");
    Scene { fleet_veto: Some("breaker"), ..it.clone() }
        .showing(Some("ERROR"))
        .rests(State::Blocked, "not replaced: breaker");
    for boots in [2, 3] {
        assert_eq!(it.showing(Some("ERROR")).call(Ok(Receipt::default())), Change::DeleteServer);
        assert_eq!(it.record.boots, boots);
        it.showing(None).call(Ok(Receipt::default()));
    }
    it.showing(Some("ERROR")).rests(State::Blocked, "3 boots have failed");
}

#[test]
fn no_harm_unasked_a_silent_new_vm_is_replaced_only_late_with_leave_and_a_live_host() {
    let mut it = Scene::condemned().reborn();
    it.view.guest = Guest::Silent("no route".into());
    it.showing(Some("ACTIVE")).rests(State::Replacing, "waiting for the server to boot");
    it.now = it.now + it.rules.boot_timeout;
    assert_eq!(it.clone().examine(), Next::Call(Change::DeleteServer));
    Arc::make_mut(&mut it.spec.policy).escalate = Escalate::Reboot;
    it.rests(State::Blocked, "escalate does not allow it");
}

#[test]
fn a_port_that_is_dropped_between_two_vms_is_still_ours_to_detach() {
    let mut it = Scene::condemned().reborn();
    it.goal.slots.pop();
    it.record.surgery = None;
    it.showing(Some("ERROR")).rests(State::Blocked, "the server is ERROR");
    assert!(it.record.managed.contains_key("wan"));
}

#[test]
fn unknown_is_not_missing_a_sweep_that_lacks_a_dropped_port_forgets_nothing() {
    let mut it = Scene::new().dropping(port("wan", "vm"), Standing::Sound);
    let whole = it.view.clone();
    it.view.actions = None;
    it.view.ports.pop();
    it.rests(State::Configured, "");
    it.view = whole;
    assert_eq!(it.step(), detach("wan"));
}

#[test]
fn an_attach_with_no_answer_is_believed_only_once_it_could_have_failed() {
    let mut it = Scene::new().expecting(port("wan", ""));
    assert_eq!(it.step(), attach("wan"));
    it.now = it.now + Duration::from_hours(1);
    it.record.resume(&it.rules, it.now);
    let mut it = it.with(port("wan", "vm"));
    it.rests(State::ReplugVm, "waiting for the attach");
    it.now = it.now + it.rules.retry_delay;
    it.clone().rests(State::Configured, "");
    it.log("attach_interface", true);
    it.rests(State::Configured, "the guest may lack it");
}

#[test]
fn accepted_means_finished_a_rebuild_outlasts_a_take_over() {
    let mut it = Scene { halt: Some("taking over"), ..Scene::new() };
    it.record.rebuild = Some(Default::default());
    it.rests(State::Unknown, "taking over; would replace");
    it.halt = None;
    assert_eq!(it.examine(), Next::Call(Change::Stop));
}

#[test]
fn unknown_is_not_missing_one_empty_list_does_not_bring_a_second_vm() {
    let mut it = Scene::condemned().reborn();
    it.now = it.now + it.rules.boot_timeout;
    for _ in 0..crate::limits::UNCLEAR_CALLS {
        it.rests(State::Replacing, "waiting for the server to appear");
    }
    assert!(matches!(it.step(), Next::Call(Change::CreateServer { .. })));
}
