use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::*;
use crate::time::Time;

fn entry(subject: &str, detail: usize) -> Entry {
    Entry {
        at: Time::default(),
        subject: subject.into(),
        id: Some(format!("id-of-{subject}")),
        actor: "root".into(),
        reason: Some("a test".into()),
        event: "asked".into(),
        detail: detail.to_string(),
        request_id: None,
    }
}

fn files(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = fs::read_dir(folder).unwrap().map(|file| file.unwrap().path());
    paths.map(|path| (path.clone(), fs::read(path).unwrap())).collect()
}

fn filled(folder: &Path) -> Store {
    let mut store = Store::open(folder).unwrap();
    for n in 0..500 {
        store.put(Kind::Job, &numbered(n), &n);
    }
    store.commit().unwrap();
    store
}

#[test]
fn only_committed_records_outlive_the_store() {
    let folder = tempfile::tempdir().unwrap();
    let mut store = filled(folder.path());
    store.remove(Kind::Job, &numbered(1));
    store.put(Kind::Job, &numbered(2), &22);
    let first = |store: &Store| -> Vec<u64> {
        store.range(Kind::Job, "", &numbered(3)).unwrap().into_values().collect()
    };
    assert_eq!(first(&store), [0, 22]);
    drop(store);
    assert_eq!(first(&Store::open(folder.path()).unwrap()), [0, 1, 2]);
}

#[test]
fn a_failed_commit_keeps_its_writes_for_the_next() {
    let mut store = Store::in_memory().unwrap();
    store.put(Kind::Router, "edge", &3);
    store.set_failing(true);
    assert!(store.commit().is_err());
    store.set_failing(false);
    store.commit().unwrap();
    store.discard();
    assert_eq!(store.get(Kind::Router, "edge").unwrap(), Some(3));
}

#[test]
fn one_agent_per_folder() {
    let folder = tempfile::tempdir().unwrap();
    let _first = Store::open(folder.path()).unwrap();
    assert!(matches!(Store::open(folder.path()), Err(Error::InUse(_))));
}

#[test]
fn a_newer_foreign_or_damaged_file_is_refused_and_untouched() {
    type Harm = fn(&Path);
    let cases: [(Harm, &str); 5] = [
        (
            |db| Connection::open(db).unwrap().execute_batch("PRAGMA user_version = 4").unwrap(),
            "has format 4",
        ),
        (
            |db| Connection::open(db).unwrap().execute_batch("PRAGMA application_id = 7").unwrap(),
            "another program",
        ),
        (|db| fs::write(db, "this is no database, only some text").unwrap(), "is damaged"),
        (|db| fs::write(db, &fs::read(db).unwrap()[..9000]).unwrap(), "is damaged"),
        (
            |db| fs::write(db, [&fs::read(db).unwrap()[..4096], &[0xff; 32768]].concat()).unwrap(),
            "is damaged",
        ),
    ];
    for (harm, says) in cases {
        let folder = tempfile::tempdir().unwrap();
        drop(filled(folder.path()));
        harm(&folder.path().join("state.db"));
        let before = files(folder.path());
        let error = Store::open(folder.path()).err().expect(says).to_string();
        assert!(error.contains(says), "{error}");
        assert!(files(folder.path()) == before, "{says}: the folder changed");
    }
}

#[test]
fn secrets_stay_put_a_removed_payload_is_in_no_file() {
    let folder = tempfile::tempdir().unwrap();
    let mut store = filled(folder.path());
    let holds_it = || {
        files(folder.path()).values().any(|bytes| bytes.windows(7).any(|part| part == b"hunter2"))
    };
    store.put(Kind::Payload, "1", &"hunter2".repeat(2000));
    store.commit().unwrap();
    assert!(holds_it());
    for path in files(folder.path()).keys() {
        assert_eq!(fs::metadata(path).unwrap().permissions().mode() & 0o077, 0, "{path:?}");
    }
    store.remove(Kind::Payload, "1");
    store.commit().unwrap();
    assert!(!holds_it());
}

#[test]
fn everything_has_a_ceiling_history_is_pruned_and_readable_without_the_agent() {
    let folder = tempfile::tempdir().unwrap();
    let mut store = Store::open(folder.path()).unwrap();
    store.keep_history(4);
    (0..9).for_each(|n| store.note(entry(["a", "b"][n % 2], n)));
    store.commit().unwrap();
    drop(store);
    let before = files(folder.path());
    let reader = Store::read_only(folder.path()).unwrap().unwrap();
    assert_eq!(reader.history(None, 99).unwrap().len(), 4);
    assert_eq!(reader.history(Some("id-of-a"), 99).unwrap(), [entry("a", 6), entry("a", 8)]);
    assert_eq!(reader.history(Some("b"), 1).unwrap(), [entry("b", 7)]);
    assert!(files(folder.path()) == before);
}

#[test]
fn history_is_dropped_only_while_the_disk_fails() {
    let buffer = crate::limits::UNSAVED_HISTORY_ROWS;
    for (disk_fails, kept) in [(false, buffer + 100), (true, buffer)] {
        let mut store = Store::in_memory().unwrap();
        for number in 0..buffer + 100 {
            store.note(entry("a", number));
        }
        store.set_failing(disk_fails);
        assert_eq!(store.commit().is_err(), disk_fails);
        store.set_failing(false);
        store.commit().unwrap();
        let history = store.history(None, usize::MAX).unwrap();
        assert_eq!(history.len(), kept);
        assert_eq!(history.last(), Some(&entry("a", buffer + 99)));
    }
}

#[test]
fn a_history_entry_with_an_unreadable_time_is_an_error() {
    let mut store = Store::in_memory().unwrap();
    store.note(entry("a", 1));
    store.commit().unwrap();
    store.db.execute("UPDATE history SET at = 'noon'", ()).unwrap();
    assert!(store.history(None, 1).unwrap_err().to_string().contains("noon"));
}

fn is_paused(store: &Store) -> bool {
    store.get(Kind::Agent, "paused").unwrap() == Some(true)
}

fn commit_once_more(folder: &Path) {
    let mut store = Store::open(folder).unwrap();
    store.remove(Kind::Job, &numbered(1));
    store.put(Kind::Agent, "paused", &false);
    store.clear_restored_notice();
    store.commit().unwrap();
}

#[test]
fn no_harm_unasked_a_restored_backup_is_paused_each_time_and_in_any_folder() {
    let home = tempfile::tempdir().unwrap();
    let elsewhere = tempfile::tempdir().unwrap();
    drop(filled(home.path()));
    let backup = fs::read(home.path().join(FILE)).unwrap();
    commit_once_more(home.path());
    for folder in [home.path(), home.path(), elsewhere.path()] {
        fs::write(folder.join(FILE), &backup).unwrap();
        for _start in 0..2 {
            let store = Store::open(folder).unwrap();
            assert!(is_paused(&store) && store.restored_notice().is_some());
        }
        commit_once_more(folder);
        let store = Store::open(folder).unwrap();
        assert!(!is_paused(&store) && store.restored_notice().is_none());
    }
}

#[test]
fn no_harm_unasked_a_restore_of_the_whole_folder_is_paused_too() {
    let (home, restored) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    drop(filled(home.path()));
    let made = |folder: &Path| fs::metadata(folder.join(commits::FILE)).unwrap().created().unwrap();
    // File times move in ticks of some milliseconds.
    for _try in 0..100_000 {
        let _ = fs::remove_file(restored.path().join(commits::FILE));
        for (path, bytes) in files(home.path()) {
            fs::write(restored.path().join(path.file_name().unwrap()), bytes).unwrap();
        }
        if made(restored.path()) != made(home.path()) {
            break;
        }
    }
    assert!(is_paused(&Store::open(restored.path()).unwrap()));
    commit_once_more(restored.path());
    assert!(!is_paused(&Store::open(restored.path()).unwrap()));
}

#[test]
fn a_crash_before_the_count_a_failed_commit_and_a_new_file_are_no_restore() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    drop(filled(folder));
    let count = fs::read(folder.join(commits::FILE)).unwrap();
    commit_once_more(folder);
    fs::write(folder.join(commits::FILE), count).unwrap();
    let mut store = Store::open(folder).unwrap();
    assert!(!is_paused(&store));

    store.put(Kind::Job, "new", &1);
    store.set_failing(true);
    assert!(store.commit().is_err());
    drop(store);
    assert!(!is_paused(&Store::open(folder).unwrap()));

    fs::remove_file(folder.join(FILE)).unwrap();
    assert!(!is_paused(&filled(folder)));
    assert!(!is_paused(&Store::open(folder).unwrap()));
}

#[test]
fn format_1_is_migrated_with_every_record_and_its_pause_as_it_was() {
    let released = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/formats/1/state.db");
    let records = |store: &Store| -> Vec<(String, String)> {
        let mut statement = store.db.prepare("SELECT kind, key FROM records").unwrap();
        statement.query_map((), |row| row.try_into()).unwrap().map(Result::unwrap).collect()
    };
    for paused in [false, true] {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(FILE);
        fs::copy(&released, &path).unwrap();
        let sql = "INSERT OR REPLACE INTO records VALUES ('agent', 'paused', ?)";
        Connection::open(&path).unwrap().execute(sql, [paused.to_string()]).unwrap();
        let backup = fs::read(&path).unwrap();
        let before = records(&Store::read_only(folder.path()).unwrap().unwrap());
        for _start in 0..2 {
            let store = Store::open(folder.path()).unwrap();
            let format = store.db.pragma_query_value(None, "user_version", |row| row.get(0));
            assert_eq!((format, is_paused(&store)), (Ok(3), paused));
            assert_eq!(records(&store), before);
        }
        commit_once_more(folder.path());
        fs::write(&path, backup).unwrap();
        assert!(Store::open(folder.path()).unwrap().restored_notice().is_some());
    }
}

#[test]
fn secrets_stay_put_files_that_others_may_read_are_closed_at_the_start() {
    let original = tempfile::tempdir().unwrap();
    let _running = filled(original.path());
    let copy = tempfile::tempdir().unwrap();
    for (path, bytes) in files(original.path()) {
        let path = copy.path().join(path.file_name().unwrap());
        fs::write(&path, bytes).unwrap();
        fs::set_permissions(path, fs::Permissions::from_mode(0o644)).unwrap();
    }
    let _store = Store::open(copy.path()).unwrap();
    let modes: Vec<_> = files(copy.path())
        .keys()
        .map(|path| fs::metadata(path).unwrap().permissions().mode() & 0o777)
        .collect();
    assert_eq!(modes, [0o600; 5]);
}

#[test]
fn accepted_means_finished_an_emptied_or_missing_file_beside_its_log_is_refused_and_untouched() {
    let (live, crashed) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let _store = filled(live.path());
    for (path, bytes) in files(live.path()) {
        fs::write(crashed.path().join(path.file_name().unwrap()), bytes).unwrap();
    }
    let path = crashed.path().join(FILE);
    let is_refused = |says: &str| {
        let before = files(crashed.path());
        assert!(Store::open(crashed.path()).err().unwrap().to_string().contains(says));
        assert!(Store::read_only(crashed.path()).is_err());
        assert!(files(crashed.path()) == before);
    };
    fs::write(&path, "").unwrap();
    is_refused("it is empty");
    fs::remove_file(&path).unwrap();
    is_refused("only its log is left");

    fs::remove_file(path.with_extension("db-wal")).unwrap();
    let mut store = Store::open(crashed.path()).unwrap();
    assert!(store.restored_notice().unwrap().contains("no jobs"));
    store.clear_restored_notice();
    assert_eq!(store.restored_notice(), None);
}

#[test]
fn accepted_means_finished_files_that_are_removed_under_the_store_are_written_again() {
    for removed in ["", "state.db", "state.db-wal", "lock"] {
        let parent = tempfile::tempdir().unwrap();
        let folder = parent.path().join("state");
        let mut store = filled(&folder);
        assert!(!store.needs_upkeep());
        if removed.is_empty() {
            fs::remove_dir_all(&folder).unwrap();
        } else {
            fs::remove_file(folder.join(removed)).unwrap();
        }
        assert!(store.needs_upkeep());
        store.put(Kind::Job, "later", &1);
        store.commit().unwrap();
        assert!(!store.needs_upkeep() && matches!(Store::open(&folder), Err(Error::InUse(_))));
        let beside = Store::read_only(&folder).unwrap().unwrap();
        assert_eq!(beside.keys(Kind::Job).unwrap().len(), 501, "{removed}");
        drop((beside, store));
        assert_eq!(Store::open(&folder).unwrap().restored_notice(), None);
    }
}

#[test]
fn a_file_that_is_put_in_place_of_the_open_one_is_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    let mut store = filled(folder.path());
    fs::write(folder.path().join("other"), "another file").unwrap();
    fs::rename(folder.path().join("other"), folder.path().join(FILE)).unwrap();
    store.put(Kind::Job, "later", &1);
    assert!(matches!(store.commit(), Err(Error::Replaced(_))));
    drop(store);
    assert_eq!(fs::read(folder.path().join(FILE)).unwrap(), b"another file");
}

#[test]
fn a_step_of_the_clock_neither_ends_a_stored_deadline_nor_prolongs_it() {
    let hour = |count: u64| Time::default() + std::time::Duration::from_hours(count);
    // The agent's clock reads 100 at the last commit, and the deadline is 5 hours later.
    for (system_then, restart, deadline) in
        [(100, 101, 105), (148, 149, 153), (52, 53, 57), (100, 10, 15)]
    {
        let folder = tempfile::tempdir().unwrap();
        let mut store = Store::open(folder.path()).unwrap();
        let job = |expires| serde_json::json!({"expires": expires, "last_call": hour(0), "before": {"moved_at": hour(9)}});
        store.note_clocks(Clocks { agent: hour(100), system: hour(100) });
        store.put(Kind::Job, "job", &job(hour(105)));
        store.commit().unwrap();
        store.note_clocks(Clocks { agent: hour(100), system: hour(system_then) });
        store.note(Entry { at: hour(100), ..entry("node", 0) });
        store.commit().unwrap();
        drop(store);
        for _start in 0..2 {
            let mut store = Store::open(folder.path()).unwrap();
            store.correct_times(hour(restart)).unwrap();
            assert_eq!(store.get(Kind::Job, "job").unwrap(), Some(job(hour(deadline))));
            assert_eq!(store.history(None, 1).unwrap()[0].at, hour(system_then));
        }
    }
}
