//! From format 2 to format 3.
//!
//! Format 2 kept what it knew of a rollout's node in the node's job. Format 3 keeps it in the rollout's
//! row and in the machine's standing. The records are handled as JSON, so that this code goes on
//! meaning the same when the program's types change.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rusqlite::{Connection, Result};
use serde::Deserialize;
use serde_json::{Value, json};

use super::numbered;
use crate::model::image::InstanceInfo;
use crate::time::Time;

/// The endings of the pause reasons that format 2 stored and format 3 derives.
const DERIVED_PAUSES: [&str; 3] =
    [" has failed", "waits for a person", "keep the rest from starting"];

struct Records<'a>(&'a Connection);

pub fn to_format_3(db: &Connection) -> Result<()> {
    let records = Records(db);
    for (uuid, evidence) in records.all("evidence", "")? {
        records.set_standing(&uuid, "evidence", evidence)?;
    }
    let (mut rollout_jobs, mut old_payloads) = (BTreeMap::<_, Vec<_>>::new(), BTreeSet::new());
    for (key, mut job) in records.all("job", "")? {
        convert_job(&mut job);
        if job["member"].is_object() {
            records.remove("job", &key)?;
            old_payloads
                .extend([&job["payload"], &job["shared_payload"]].map(text).map(String::from));
            rollout_jobs.entry(number(&job["batch"])).or_default().push(job);
        } else {
            records.put("job", &key, &job)?;
        }
    }
    for (key, mut batch) in records.all("batch", "")? {
        convert_results(&records, &key, &batch)?;
        let jobs = rollout_jobs.remove(&number(&batch["id"])).unwrap_or_default();
        convert_rollout(&records, &key, &batch, jobs)?;
        convert_batch(&mut batch);
        records.put("batch", &key, &batch)?;
    }
    for key in old_payloads {
        records.remove("payload", &key)?;
    }
    db.execute("DELETE FROM records WHERE kind IN ('evidence', 'rollout')", []).map(drop)
}

fn convert_job(job: &mut Value) {
    let batches = Vec::<u64>::deserialize(take(job, "batches")).unwrap_or_default();
    job["batch"] = json!(batches.first());
    job["followers"] = json!(batches.get(1..).unwrap_or_default());
    take(job, "keeps_payload");
    job["has_changed"] = json!(job["phase"]["phase"] == "running");
    if job["verb"] == "rebuild" && job["former"].is_object() {
        job["replacement"] =
            replacement(&job["batch"], &job["accepted"], way_back(&job["former"]), &job["before"]);
    }
}

fn convert_batch(batch: &mut Value) {
    let is_derived = DERIVED_PAUSES.iter().any(|end| text(&batch["paused"][0]).ends_with(end));
    let waits_after_canary = text(&batch["paused"][0]).ends_with(DERIVED_PAUSES[1]);
    let has_passed_canary = number(&batch["succeeded"]) >= number(&batch["limits"]["canary"]);
    batch["is_canary_approved"] =
        json!(batch["limits"].is_object() && has_passed_canary && !waits_after_canary);
    batch["name"] = batch.get_mut("limits").map(|limits| take(limits, "name")).unwrap_or_default();
    batch["last_result"] = take(batch, "last_failure");
    take(batch, "failed");
    if is_derived {
        batch["paused"] = Value::Null;
    }
}

/// Moves the former images and the recent failures of a batch to its machines.
fn convert_results(records: &Records<'_>, key: &str, batch: &Value) -> Result<()> {
    let formers = records.all("rollout", &format!("{key}/former/"))?;
    let mut last_results = BTreeMap::new();
    for (number, mut result) in records.all("result", &format!("{key}/"))? {
        let uuid = text(&result["uuid"]).to_owned();
        if result["outcome"] == "succeeded" || formers.contains_key(&uuid) {
            result["changed"] = true.into();
            records.put("result", &format!("{key}/{number}"), &result)?;
        }
        last_results.insert(uuid, result);
    }
    for (uuid, result) in last_results.iter().filter(|(_, result)| result["snapshot"].is_object()) {
        let (left, at) = (&result["snapshot"], result.get("ended").unwrap_or(&batch["created"]));
        if matches!(text(&result["outcome"]), "failed" | "unknown")
            && !batch["last_failure"].is_null()
        {
            let failure = json!({"batch": batch["id"], "verb": batch["order"]["verb"], "at": at, "left": left});
            records.set_standing(uuid, "failure", failure)?;
        }
        if let Some(former) = formers.get(uuid) {
            let earlier = records.get("machine", uuid)?["replacement"].take();
            let former = if earlier["has_worked"] == false {
                earlier["former"].clone()
            } else {
                way_back(former)
            };
            let mut replacement = replacement(&batch["id"], at, former, left);
            replacement["has_worked"] = json!(result["outcome"] == "succeeded");
            records.set_standing(uuid, "replacement", replacement)?;
        }
    }
    Ok(())
}

fn replacement(batch: &Value, at: &Value, former: Value, left: &Value) -> Value {
    json!({"batch": batch, "at": at, "image": null, "former": former, "has_worked": false, "left": left})
}

fn way_back(record: &Value) -> Value {
    let info = InstanceInfo::deserialize(record).unwrap_or_default().as_given();
    match info.source() {
        Some(_) => json!({"Ok": {"info": info, "sum": null}}),
        None => json!({"Err": "its record named no image before"}),
    }
}

/// Makes a row of each job and each failed node of a rollout, and a downtime of each node that is out of service.
fn convert_rollout(
    records: &Records<'_>,
    key: &str,
    batch: &Value,
    jobs: Vec<Value>,
) -> Result<()> {
    let mut nodes = Vec::new();
    for mut failed in records.all("rollout", &format!("{key}/failed/"))?.into_values() {
        convert_job(&mut failed["job"]);
        failed["job"]["shared_payload"] = Value::Null;
        nodes.push((failed["job"].take(), failed["payload"].take(), true));
    }
    for job in jobs {
        let payload = records.get("payload", text(&job["payload"]))?;
        nodes.push((job, payload, false));
    }
    if !nodes.is_empty() {
        let groups = records.get("rollout", &format!("{key}/groups/"))?;
        records.put("groups", key, &if groups.is_null() { json!({}) } else { groups })?;
    }
    for (index, (mut job, payload, has_failed)) in nodes.into_iter().enumerate() {
        let (uuid, member) = (text(&job["node"]).to_owned(), take(&mut job, "member"));
        let (row_key, shared_key) = (format!("{key}/{uuid}"), format!("{key}/shared"));
        let shared = records.get("payload", text(&job["shared_payload"]))?;
        for (field, key, payload) in
            [("payload", &row_key, payload), ("shared_payload", &shared_key, shared)]
        {
            if payload.is_object() {
                records.put("payload", key, &payload)?;
                job[field] = json!(key);
            }
        }
        let is_untouched = member["stage"] == "untouched" && job["is_prepared"] != true;
        let is_waiting = is_untouched && matches!(text(&job["phase"]["phase"]), "queued" | "ready");
        let is_resumed = member["is_resumed"] == true;
        if !is_waiting || is_resumed {
            let downtime = downtime(batch, &job, &member, has_failed || is_waiting);
            records.set_standing(&uuid, "downtime", downtime)?;
        }
        let (phase, clearance) = match text(&member["stage"]) {
            _ if has_failed => ("failed", None),
            _ if is_waiting => ("waiting", None),
            _ if !member["verdict"].is_null() => ("started", None),
            "before" => ("started", Some("asked")),
            _ => ("started", Some("granted")),
        };
        if clearance.is_some() {
            job["clearance"] = json!(clearance);
            records.put("job", &numbered(number(&job["id"])), &job)?;
        }
        (job["clearance"], job["phase"]) = ("unasked".into(), json!({"phase": "queued"}));
        let place = if is_resumed { json!({"repeat": index}) } else { json!({"first": index}) };
        let has_operated = member["has_operated"] == true;
        let row = json!({"place": place, "phase": phase, "job": job, "has_operated": has_operated, "started": member["started"]});
        records.put("row", &row_key, &row)?;
    }
    Ok(())
}

/// `has_failed`: the node waits to be mended, or for its next attempt.
fn downtime(batch: &Value, job: &Value, member: &Value, has_failed: bool) -> Value {
    let (old_stage, verdict) = (&member["stage"], &member["verdict"]);
    let soak = Duration::deserialize(&member["soak"]).ok();
    let stage = match (text(old_stage), Time::deserialize(&old_stage["soak"]["until"])) {
        _ if has_failed => json!("failed"),
        (_, Ok(until)) => {
            json!({"soaking": {"since": Time::default() + (until - Time::default()).saturating_sub(soak.unwrap_or_default())}})
        }
        ("before", _) => json!("draining"),
        ("check" | "recheck", _) => json!("checking"),
        ("after", _) => json!("returning"),
        ("on_failure", _) => json!("reporting"),
        ("done", _) => json!("over"),
        _ => json!("changing"),
    };
    let reason = verdict["reason"].as_str().unwrap_or("its last attempt has failed");
    let hook = ["before", "check", "after"]
        .into_iter()
        .find(|hook| reason.starts_with(&format!("its {hook} hook")));
    let has_fault =
        has_failed || stage == "reporting" || member["is_resumed"] == true && verdict.is_null();
    let has_served_again = old_stage == "recheck" || old_stage.is_object();
    let has_run = job["has_changed"] == true && !verdict.is_null() || member["is_resumed"] == true;
    let checks = json!({"hooks": member["hooks"], "soak": soak.filter(|_| old_stage != "recheck")});
    json!({
        "batch": batch["id"],
        "verb": batch["order"]["verb"],
        "name": job["name"],
        "image": job["image"],
        "since": member["started"].as_str().unwrap_or(text(&job["accepted"])),
        "checks": checks,
        "planned": verdict.is_null().then_some(&checks),
        "drained_by": Vec::from_iter(member["hooks"].as_str().filter(|_| !has_served_again)),
        "is_unproven": has_run && hook != Some("after") && (has_fault || stage == "checking"),
        "stage": stage,
        "has_passed": false,
        "has_operated": member["has_operated"] == true,
        "left": job["before"],
        "verdict": verdict,
        "told": if has_failed { "everything" } else { "nothing" },
        "is_cancelled": false,
        "fault": has_fault.then(|| json!({"reason": reason, "hook": hook})),
        "may_be_mended": false,
        "is_bmc_unchecked": false,
        "can_undo": has_run && job["replacement"]["former"]["Ok"].is_object(),
        "output": member["output"].as_array().cloned().unwrap_or_default(),
    })
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_default()
}

/// Removes a field, and returns its value or null.
fn take(object: &mut Value, field: &str) -> Value {
    object.as_object_mut().and_then(|fields| fields.remove(field)).unwrap_or_default()
}

impl Records<'_> {
    /// The records whose keys begin with `prefix`, by the rest of the key. A record that is no JSON
    /// object stays as it is, for its reader to report.
    fn all(&self, kind: &str, prefix: &str) -> Result<BTreeMap<String, Value>> {
        let sql = "SELECT substr(key, length(?2) + 1), json FROM records WHERE kind = ?1 AND key >= ?2 AND key < ?2 || '~'";
        let mut statement = self.0.prepare(sql)?;
        let parse = |json: String| serde_json::from_str(&json).unwrap_or_default();
        let rows =
            statement.query_map([kind, prefix], |row| Ok((row.get(0)?, parse(row.get(1)?))))?;
        let mut records: BTreeMap<String, Value> = rows.collect::<Result<_>>()?;
        records.retain(|_, record| record.is_object());
        Ok(records)
    }

    /// Null if there is no such record.
    fn get(&self, kind: &str, key: &str) -> Result<Value> {
        let sql = "SELECT ifnull(max(json), 'null') FROM records WHERE kind = ? AND key = ?";
        let json: String = self.0.query_row(sql, [kind, key], |row| row.get(0))?;
        Ok(serde_json::from_str(&json).ok().filter(Value::is_object).unwrap_or_default())
    }

    fn put(&self, kind: &str, key: &str, record: &Value) -> Result<()> {
        self.0
            .execute("REPLACE INTO records VALUES (?, ?, ?)", [kind, key, &record.to_string()])
            .map(drop)
    }

    fn remove(&self, kind: &str, key: &str) -> Result<()> {
        self.0.execute("DELETE FROM records WHERE kind = ? AND key = ?", [kind, key]).map(drop)
    }

    fn set_standing(&self, uuid: &str, field: &str, value: Value) -> Result<()> {
        let mut standing = self.get("machine", uuid)?;
        standing[field] = value;
        self.put("machine", uuid, &standing)
    }
}

/// Takes and returns records as kind, key and JSON.
#[cfg(test)]
pub fn migrate_records(
    old: impl Iterator<Item = [String; 3]>,
) -> BTreeMap<(String, String), String> {
    let db = super::open::in_memory().unwrap();
    for record in old {
        db.execute("INSERT INTO records VALUES (?, ?, ?)", record).unwrap();
    }
    to_format_3(&db).unwrap();
    let mut all = db.prepare("SELECT * FROM records").unwrap();
    let rows = all.query_map([], |row| Ok(((row.get(0)?, row.get(1)?), row.get(2)?)));
    rows.unwrap().map(Result::unwrap).collect()
}
