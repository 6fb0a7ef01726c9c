use super::*;
use crate::routers::{membership, sharing};

fn sync(registry: &mut Registry, names: &[&str], context: &mut Context) -> config::Routers {
    let mut settings = config::Routers::default();
    for name in names {
        settings.list.push(Arc::new(Router { name: name.to_string(), ..Router::default() }));
    }
    let update = membership::for_settings(registry, &settings, context).unwrap();
    registry.apply(update, context);
    settings
}

#[test]
fn a_router_that_leaves_and_returns_keeps_its_counters_but_not_its_rebuild() {
    let (mut registry, mut context) = (Registry::default(), Context::for_test());
    let settings = sync(&mut registry, &["edge"], &mut context);
    registry.activate("edge", &settings, &context).unwrap();
    registry.edit("edge", &mut context, |record| {
        record.reboots = 1;
        record.rebuild = Some(Default::default());
    });
    sync(&mut registry, &[], &mut context);
    assert!(!registry.has("edge"));
    sync(&mut registry, &["edge"], &mut context);
    let record = &registry.active("edge").unwrap().record;
    assert_eq!((record.reboots, &record.rebuild), (1, &None));
}

#[test]
fn a_record_follows_its_server_through_a_swap_of_names_and_a_restart() {
    let (mut registry, mut context) = (Registry::default(), Context::for_test());
    let configure = |registry: &mut Registry, routers: [(&str, &str); 2], context: &mut Context| {
        let mut settings = config::Routers::default();
        for (name, server) in routers {
            let spec = Router { name: name.into(), server: server.into(), ..Router::default() };
            settings.list.push(Arc::new(spec));
        }
        registry.apply(membership::for_settings(registry, &settings, context).unwrap(), context);
        routers.map(|(name, _)| {
            registry.activate(name, &settings, context).unwrap();
            registry.active(name).unwrap().record.reboots
        })
    };
    configure(&mut registry, [("a", "one"), ("b", "two")], &mut context);
    for (name, server, reboots) in [("a", "one", 1), ("b", "two", 2)] {
        registry.edit(name, &mut context, |record| {
            record.server = Some((server.into(), format!("id-{server}")));
            record.reboots = reboots;
        });
    }
    assert_eq!(configure(&mut registry, [("a", "two"), ("b", "one")], &mut context), [2, 1]);
    let restarted = &mut Registry::default();
    assert_eq!(configure(restarted, [("a", "new"), ("c", "id-two")], &mut context), [0, 2]);
}

#[test]
fn a_request_awaits_the_first_sweep_after_it_whatever_others_ask() {
    let (mut registry, mut context) = (Registry::default(), Context::for_test());
    let settings = sync(&mut registry, &["a", "b"], &mut context);
    let second = |count| Time::default() + std::time::Duration::from_secs(count);
    for (name, asked) in [("a", 2), ("b", 4)] {
        registry.activate(name, &settings, &context).unwrap();
        registry.await_sweep(name, second(asked));
    }
    for (began, waiting) in [(1, &["a", "b"][..]), (3, &["b"]), (4, &[])] {
        registry.note_sweep_end(second(began));
        assert_eq!(registry.active_names(|router| router.awaits_sweep.is_some()), waiting);
    }
}

#[test]
fn no_harm_unasked_the_next_holder_finds_the_group_paused() {
    let (mut first, mut context) = (Registry::default(), Context::for_test());
    let settings = config::Routers::default();
    sharing::import(&mut first, &BTreeMap::new(), &settings, &mut context).unwrap();
    for paused in [true, false] {
        first.set_group_paused(paused);
        let names = first.take_unshared(10);
        let changes = sharing::export(&first, &names, &context).unwrap().into_iter();
        let records = changes.map(|(name, json)| (name, json.unwrap())).collect();
        let mut second = Registry::default();
        sharing::import(&mut second, &records, &settings, &mut context).unwrap();
        assert_eq!(second.is_group_paused(), paused);
    }
}

#[test]
fn a_holder_shares_the_records_that_change_and_no_others() {
    let (mut registry, mut context) = (Registry::default(), Context::for_test());
    let settings = sync(&mut registry, &["a", "b"], &mut context);
    sharing::import(&mut registry, &BTreeMap::new(), &settings, &mut context).unwrap();
    for (name, boots) in [("a", 0), ("b", 1)] {
        registry.activate(name, &settings, &context).unwrap();
        registry.edit(name, &mut context, |record| record.boots = boots);
    }
    assert_eq!(registry.take_unshared(10), ["b"]);
    assert!(!registry.has_unshared());
}
