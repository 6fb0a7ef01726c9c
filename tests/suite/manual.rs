//! Runs the manual. Each page gets a simulated cloud and an agent, and its commands run in order.
//! `config::tests` loads its configurations.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use serde_json::json;

use crate::support::{Agent, Proxy, Ran, Rule, Simulator, http};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const IMAGES: &str = "http://images.example";

fn read(file: &str) -> String {
    fs::read_to_string(Path::new(ROOT).join(file)).unwrap()
}

fn pages() -> Vec<String> {
    let files = fs::read_dir(Path::new(ROOT).join("docs")).unwrap();
    let pages = files.map(|file| format!("docs/{}", file.unwrap().file_name().display()));
    pages.chain(["README.md".into(), "CHANGELOG.md".into()]).collect()
}

/// The page's code blocks, each with its language.
fn blocks(page: &str) -> Vec<(String, String)> {
    let text = read(page).replace("\\\n", "");
    let blocks = text.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap());
    blocks.map(|(language, body)| (language.into(), body.into())).collect()
}

/// The page's commands, each with the lines that it is shown to print.
fn commands(page: &str) -> Vec<(String, Vec<String>)> {
    let mut commands: Vec<(String, Vec<String>)> = Vec::new();
    for (language, body) in blocks(page) {
        for line in body.lines().map(str::trim).filter(|line| !line.is_empty()) {
            match (language.as_str(), line.strip_prefix("$ ")) {
                ("sh", _) => commands.push((line.into(), Vec::new())),
                ("console", Some(command)) => commands.push((command.into(), Vec::new())),
                ("console", None) => commands.last_mut().unwrap().1.push(line.into()),
                _ => {}
            }
        }
    }
    commands
}

/// The server of the images also answers for each node's own system.
fn local(text: &str, server: &Proxy) -> String {
    text.replace(IMAGES, server.url()).replace("http://{name}.example", server.url())
}

/// Six nodes in service in three racks, four free ones, two that have failed, and a router.
struct Site {
    agent: Agent,
    images: Proxy,
    _cloud: Simulator,
}

impl Site {
    fn start() -> Self {
        let cloud =
            Simulator::start(&["--nodes=12".into(), "--routers=1".into(), "--ramdisk".into()]);
        let (url, images) = (&cloud.url, Proxy::to(&cloud.url));
        let sum = "0".repeat(64);
        // A JSON string has no lines, but a checksum file may have further words on one.
        images.set_rule(move |_| {
            Rule::Answer(200, format!(" SHA256 (os-1.qcow2) (os-2.qcow2) = {sum} ").into())
        });
        let call = |method, path: String, body| {
            let version = [("x-openstack-ironic-api-version", "1.80")];
            let answer =
                http::send(method, &format!("{url}/baremetal/v1/nodes/{path}"), &version, &body);
            http::success((answer.status, answer.body));
        };
        let add = |path: &str, value: String| json!({"op": "add", "path": path, "value": value});
        let error = format!(
            "Validation of image href {IMAGES}/os-3.qcow2 failed, reason: Got HTTP code 404"
        );
        for number in 0..12 {
            let mut patch = vec![
                add("/extra/rack", format!("r{}", number / 2)),
                add("/instance_info/image_source", format!("{}/os-1.qcow2", images.url())),
                add("/instance_info/image_checksum", format!("{}/SHA256SUMS", images.url())),
            ];
            if number >= 10 {
                patch.push(add("/driver_info/lab_deploy", "fail".into()));
                patch.push(add("/driver_info/lab_error", error.clone()));
            }
            call("PATCH", format!("node-{number:04}"), patch.into());
            if !(6..10).contains(&number) {
                call(
                    "PUT",
                    format!("node-{number:04}/states/provision"),
                    json!({"target": "active"}),
                );
            }
        }
        let yaml =
            |page| blocks(page).into_iter().find(|(language, _)| language == "yaml").unwrap().1;
        let fleet = local(&yaml("docs/fleet.md"), &images);
        let hooks = blocks("docs/rollouts.md")
            .into_iter()
            .find_map(|(_, body)| Some(body[body.find("[hooks.")?..].to_owned()));
        let agent = Agent::new(&format!(
            "[nodes]\ncloud = 'prod'\npoll_interval = '50ms'\nsweep_interval = '300ms'
             [routers]\ncloud = 'prod'\nretry_delay = '50ms'
             [[router]]\nname = 'edge-1'\nserver = 'router-0000'\nports = ['router-0000-external']
             [[notify]]\ncommand = ['cat']\n{}",
            hooks.unwrap()
        ));
        let auth = json!({
            "auth_url": format!("{url}/identity/v3"), "username": "routers", "password": "routers-password",
            "project_name": "routers", "domain_name": "Default",
        });
        let prod = json!({"auth": auth, "baremetal_endpoint_override": format!("{url}/baremetal")});
        agent
            .write(".config/openstack/clouds.yaml", &json!({"clouds": {"prod": prod}}).to_string());
        agent.write("fleet.yaml", &fleet);
        fs::create_dir(agent.path("bin")).unwrap();
        symlink(crate::support::binary(), agent.path("bin/pointsman")).unwrap();
        symlink("/bin/true", agent.path("bin/kubectl")).unwrap();
        let path = format!("{}:/usr/bin:/bin", agent.path("bin").display());
        let mut agent = agent.with_env("PATH", &path);
        agent.launch(&[]);
        agent.until("status", |status| {
            status["nodes"]["states"] == json!({"active": 6, "available": 4, "deploy failed": 2})
                && status["attention"][1]["cause"] == "image_address"
                && status["routers"]["states"]["configured"] == 1
        });
        Self { agent, images, _cloud: cloud }
    }

    /// Runs the line in a shell, and says yes if it asks.
    fn run(&self, line: &str) -> Ran {
        let model = self.agent.command(&[]);
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", &local(line, &self.images)]).current_dir(self.agent.path(""));
        shell.env_clear().envs(model.get_envs().filter_map(|(name, value)| Some((name, value?))));
        let ran = Ran::from(shell.output().unwrap());
        if ran.code == 2 && ran.err.contains("--yes") && !line.ends_with("--yes") {
            return self.run(&format!("{line} --yes"));
        }
        ran
    }
}

#[test]
fn each_command_runs_and_prints_what_is_shown() {
    let package_tests =
        ["cases", "run", "upgrade"].map(|name| read(&format!("tests/packages/{name}"))).concat();
    let mut count = 0;
    for page in pages() {
        let mut site = None;
        for (line, shown) in commands(&page) {
            let (command, comment) = line.split_once("  #").unwrap_or((&line, ""));
            let command = command.trim();
            count += 1;
            if !command.starts_with("pointsman ") {
                assert!(
                    package_tests.contains(command),
                    "{page}: tests/packages does not run {command}"
                );
                continue;
            }
            let site = site.get_or_insert_with(Site::start);
            let fails =
                comment == " exits 1" || shown.iter().any(|line| line.starts_with("pointsman: "));
            let ran = site.run(command).exits(fails.into());
            let printed = format!("{}{}", ran.out, ran.err).replace(site.images.url(), IMAGES);
            let mut rest = printed.as_str();
            for piece in shown.iter().flat_map(|line| line.split("...")).map(str::trim) {
                let found = rest.split_once(piece);
                rest = found
                    .unwrap_or_else(|| panic!("{page}: no {piece:?} from {command}:\n{printed}"))
                    .1;
            }
        }
    }
    assert!(count > 30, "{count}");
}

#[test]
fn the_manifest_deploys_and_each_json_field_and_metric_is_there() {
    let site = Site::start();
    let (_, manifest) =
        blocks("docs/rollouts.md").into_iter().find(|(language, _)| language == "yaml").unwrap();
    site.agent.write("nodes.yaml", &manifest.replace(IMAGES, site.images.url()));
    let mut printed =
        site.run("pointsman node deploy --manifest nodes.yaml --wait --json").exits(0).out;
    for command in [
        "status",
        "triage",
        "explain node-0010",
        "node list",
        "node deploy node-0006",
        "batch show 1",
        "router list",
        "history",
        "check",
        "node record node-0000",
        "apply fleet.yaml --check",
    ] {
        printed += &site.run(&format!("pointsman {command} --json")).out;
    }
    let reference = read("docs/reference.md");
    let table = reference.split("## JSON").nth(1).unwrap().split("## ").next().unwrap();
    let cells = table.lines().filter_map(|row| row.split('|').nth(2));
    for field in cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)) {
        assert!(printed.contains(&format!("\"{field}\":")), "no command prints {field}");
    }
    for line in site.run("pointsman metrics").out.lines() {
        if let Some(name) =
            line.strip_prefix("# TYPE pointsman_").and_then(|rest| rest.split(' ').next())
        {
            assert!(reference.contains(&format!("`{name}")), "the reference lacks {name}");
        }
    }
}

#[test]
fn each_link_alert_and_setting_has_its_place() {
    for page in pages() {
        for link in read(&page).split("](").skip(1).map(|rest| rest.split(')').next().unwrap()) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() {
                page.clone().into()
            } else {
                Path::new(&page).with_file_name(file)
            };
            let text = fs::read_to_string(Path::new(ROOT).join(target));
            let text =
                text.unwrap_or_else(|_| panic!("{page}: {link}")).to_lowercase().replace(' ', "-");
            let text = text.replace(['\'', '"', ',', '.', '`'], "");
            assert!(anchor.is_empty() || text.contains(&format!("#-{anchor}\n")), "{page}: {link}");
        }
    }
    let (runbook, reference) = (read("docs/operating.md"), read("docs/reference.md"));
    for alert in read("packaging/alerts.yml")
        .lines()
        .filter_map(|line| line.split("alert: Pointsman").nth(1))
    {
        assert!(runbook.contains(&format!("`{alert}`")), "{alert} has no entry in the runbook");
    }
    for line in read("packaging/pointsman.toml").lines().filter(|line| !line.starts_with("# ")) {
        if let Some((key, _)) = line.trim_start_matches('#').split_once(" = ") {
            assert!(reference.contains(&format!("`{key}`")), "the reference lacks {key}");
        }
    }
}
