use std::time::Duration;

use super::*;

const NODES: &str = "[nodes]\nendpoint = 'http://127.0.0.1:6385'\n";

fn env() -> Env {
    let login = [("OS_AUTH_TYPE", "none"), ("OS_ENDPOINT", "http://127.0.0.1:1")];
    login.map(|(name, value)| (name.into(), value.into())).into()
}

fn parse(text: &str) -> Result<Config, String> {
    Config::parse(Path::new("p.toml"), text.into(), &env()).map_err(|error| error.to_string())
}

#[test]
fn a_duration_may_be_written_in_any_usual_way() {
    for value in ["30", "30.0", "'30'", "'30s'", "\"0.5M\"", "'30 seconds'"] {
        let config =
            parse(&format!("{NODES}poll_interval = {value}").replace('\n', "\r\n")).unwrap();
        assert_eq!(config.nodes.unwrap().0.poll_interval, Duration::from_secs(30), "{value}");
    }
}

#[test]
fn an_error_has_its_line_and_its_cure() {
    let router = "[routers]\n[[router]]\nname = 'a'\n";
    for (text, error) in [
        ("[node]".into(), "p.toml:1: unknown key `node`; did you mean `nodes`?"),
        (format!("{NODES}Workers = 2"), "p.toml:3: unknown key `Workers`; did you mean `workers`?"),
        (format!("{NODES}workers = '2'"), "p.toml:3: workers: write a whole number from 1 to 256"),
        (
            format!("{NODES}poll_interval = 'soon'"),
            "p.toml:3: poll_interval: \"soon\" is not a duration",
        ),
        (format!("{NODES}poll_interval = 0"), "p.toml:3: poll_interval: write a duration from"),
        (format!("{NODES}poll_interval = 30s"), "p.toml:3: poll_interval: "),
        (
            format!("{NODES}[nodes.watchdog]\nrestart_command = 'a b'"),
            "p.toml:4: restart_command: write the program",
        ),
        ("\n[nodes]\nendpoint = 'ironic'".into(), "p.toml:2: [nodes]: "),
        (
            "[routers]\nescalate = 'Reboot'".into(),
            "p.toml:2: escalate: unknown value `Reboot`; did you mean `reboot`?",
        ),
        ("[[router]]\nname = 'a'".into(), "p.toml:1: [[router]] does nothing by itself"),
        (router.into(), "p.toml:2: give router a one of `ports`"),
        (
            format!("{router}ports = 'x'"),
            "p.toml:4: ports: invalid type: string \"x\", expected a list in brackets",
        ),
        (
            format!("{router}ports = ['x']\n[[router]]\nname = 'b'\nports = ['x']"),
            "p.toml:5: port x is already router a's",
        ),
        (
            format!("{NODES}[gate]\nlisten = '127.0.0.1:6385'"),
            "p.toml:3: [gate]: [nodes] reaches Ironic at the gate's own",
        ),
        ("operator_group = 'no such group'".into(), "p.toml:1: there is no group"),
    ] {
        let found = parse(&text).unwrap_err();
        assert!(found.starts_with(error), "{found}");
    }
}

#[test]
fn we_never_flood_the_conductor_the_cap_follows_from_ironic_conf() {
    let folder = tempfile::tempdir().unwrap();
    let load = |conductor: &str, nodes: &str| {
        std::fs::write(
            folder.path().join("ironic.conf"),
            format!("[DEFAULT]\nauth_strategy = noauth\n[conductor]\n{conductor}"),
        )
        .unwrap();
        let config = Config::parse(
            &folder.path().join("p.toml"),
            format!("[nodes]\nironic_conf = 'ironic.conf'\n{nodes}"),
            &Env::new(),
        )
        .unwrap();
        let mut nodes = Nodes::clone(&config.nodes.unwrap().0);
        nodes.offered = conductor.strip_prefix("# 1.").and_then(|minor| minor.parse().ok());
        assert_eq!(nodes.cap_elsewhere(), nodes.cap().min(16));
        (nodes.cap(), nodes.pool_warnings().count())
    };
    // With real deploy steps on a busy host, 15 at once jammed a pool of 40, and 11 did not.
    assert_eq!(load("workers_pool_size = 40", ""), (11, 0));
    assert_eq!(load("", ""), (209, 0));
    assert_eq!(load("# 1.82", ""), (61, 0));
    assert_eq!(load("# 1.82", "release = '2023.1'"), (81, 0));
    assert_eq!(load("workers_pool_size = 40\nsync_power_state_workers = 2", ""), (17, 0));
    assert_eq!(load("max_concurrent_deploy = 10", ""), (10, 0));
    assert_eq!(load("workers_pool_size = 3", ""), (1, 1));
    assert_eq!(load("workers_pool_size = 40", "max_in_flight = 15"), (15, 1));
    assert!(Nodes::default().explain_cap().contains("16 assumes a workers_pool_size of 46"));
}

#[test]
fn the_conductors_files_are_read_in_oslos_order() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, pool: u32| {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        let text =
            format!("[DEFAULT]\nauth_strategy = noauth\n[conductor]\nworkers_pool_size = {pool}");
        std::fs::write(path, text).unwrap();
    };
    let has_pool = |setting: &str, pool: u32| {
        let text = format!("[nodes]\nironic_conf = {setting}");
        let config = Config::parse(&folder.path().join("p.toml"), text, &Env::new()).unwrap();
        let sum = config.nodes.unwrap().0.explain_cap();
        assert!(sum.starts_with(&format!("workers_pool_size {pool},")), "{setting}: {sum}");
    };
    write("ironic.conf", 100);
    write("ironic-conductor.conf", 90);
    has_pool("'ironic.conf'", 90);
    has_pool("['ironic.conf']", 100);
    write("ironic.conf.d/10-late.conf", 70);
    write("ironic.conf.d/02-early.conf", 80);
    write("ironic.conf.d/99-old.conf.bak", 41);
    has_pool("'ironic.conf'", 70);
    has_pool("['ironic.conf']", 100);
    write("site.conf", 60);
    has_pool("['ironic.conf', 'site.conf']", 60);
    has_pool("['site.conf', 'ironic.conf.d']", 70);
}

/// Loads `text` beside the files and clouds that the examples name.
fn load_example(text: &str) -> Config {
    let folder = tempfile::tempdir().unwrap();
    let cloud = "{auth_type: none, auth: {endpoint: 'http://127.0.0.1:1'}}";
    let clouds = folder.path().join("clouds.yaml");
    std::fs::write(&clouds, format!("clouds: {{prod: {cloud}, bifrost: {cloud}}}")).unwrap();
    std::fs::write(folder.path().join("ironic.conf"), "[DEFAULT]\nauth_strategy = noauth").unwrap();
    let env = [("OS_CLIENT_CONFIG_FILE", clouds.to_str().unwrap()), ("OS_CLOUD", "prod")];
    let group = nix::unistd::Group::from_gid(nix::unistd::getgid()).unwrap().unwrap().name;
    let text = text
        .replace("/etc/ironic/", "")
        .replace("group = \"operator\"", &format!("group = \"{group}\""));
    let loaded = Config::parse(
        &folder.path().join("p.toml"),
        text.clone(),
        &env.map(|(name, value)| (name.into(), value.into())).into(),
    );
    loaded.unwrap_or_else(|error| panic!("{error}\n{text}"))
}

#[test]
fn the_packaged_file_does_nothing_and_shows_the_true_defaults() {
    let packaged = include_str!("../../packaging/pointsman.toml");
    assert!(matches!(
        load_example(packaged),
        Config { nodes: None, routers: None, metrics: None, .. }
    ));

    let is_setting =
        |line: &&str| line.starts_with('#') && line.len() > 1 && !line.starts_with("# ");
    let settings: Vec<&str> = packaged.lines().filter(is_setting).map(|line| &line[1..]).collect();
    let config = load_example(
        &settings
            .iter()
            .filter(|line| !["cert", "key "].iter().any(|key| line.starts_with(key)))
            .copied()
            .collect::<Vec<_>>()
            .join("\n"),
    );
    assert_eq!(config.routers.as_ref().unwrap().list.len(), 3);
    // Leaving out any line that holds a number, a duration or a switch changes nothing.
    let shown = |lines: &[&str]| {
        let config = load_example(&lines.join("\n"));
        format!(
            "{:?}",
            (config.history, config.nodes.map(|(nodes, _)| nodes), config.routers, config.gate)
        )
    };
    let is_example = |line: &&str| {
        ["ironic_conf", "release", "max_in_flight", "cacert", "cert", "key "]
            .iter()
            .any(|key| line.starts_with(key))
    };
    let all: Vec<&str> = settings.into_iter().filter(|line| !is_example(line)).collect();
    let is_default = |line: &&str| {
        line.split_once(" = ").is_some_and(|(_, value)| {
            value == "false" || crate::time::parse_duration(value.trim_matches('"')).is_ok()
        })
    };
    assert_eq!(
        shown(&all),
        shown(&all.iter().copied().filter(|line| !is_default(line)).collect::<Vec<_>>())
    );
}

#[test]
fn the_manual_s_examples_load() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let pages = root
        .join("docs")
        .read_dir()
        .unwrap()
        .map(|page| page.unwrap().path())
        .chain([root.join("README.md")]);
    let pages: Vec<String> = pages.map(|page| std::fs::read_to_string(page).unwrap()).collect();
    let examples = pages
        .iter()
        .flat_map(|page| page.split("```toml\n").skip(1))
        .map(|rest| rest.split("```").next().unwrap());
    assert!(examples.map(load_example).count() >= 5);
}

#[test]
fn secrets_stay_put_a_basic_login_in_the_environment_goes_only_to_its_own_ironic() {
    let has_login = |address: &str| {
        let login = [
            ("AUTH_TYPE", "http_basic"),
            ("ENDPOINT", address),
            ("USERNAME", "u"),
            ("PASSWORD", "p"),
        ];
        let env = login.map(|(name, value)| (format!("OS_{name}"), value.into())).into();
        Config::parse(Path::new("p.toml"), NODES.into(), &env).unwrap().nodes.unwrap().1.auth
            != crate::credentials::Auth::None
    };
    assert_eq!(["http://127.0.0.1:6385/", "http://127.0.0.2:6385"].map(has_login), [true, false]);
}

#[test]
fn a_lease_has_to_outlast_the_longest_call() {
    let env = [("OS_AUTH_TYPE", "none"), ("OS_ENDPOINT", "http://cloud")]
        .map(|(a, b)| (a.into(), b.into()))
        .into();
    let lease = |keys: &str| {
        let text = format!(
            "[routers]\nguest = {{ driver = 'astara', push = true, timeout = 90 }}\n[routers.lease]\n{keys}"
        );
        let config =
            Config::parse(Path::new("pointsman.toml"), text, &env).map_err(|it| it.to_string())?;
        Ok::<_, String>(config.routers.unwrap().lease.clone().unwrap().ttl.as_secs())
    };
    let sound = "group = 'edge'\nendpoints = ['http://etcd:2379']\n";
    assert_eq!([lease(sound), lease(&format!("{sound}ttl = 93"))], [Ok(180), Ok(93)]);
    for (keys, words) in [
        (format!("{sound}ttl = 92"), "make it 1m33s or more"),
        (format!("{sound}key = 'k'"), "no `cert`"),
        (sound.replace("edge", "a/b"), "letters, digits"),
        (sound.replace("http://", ""), "like [\"https://"),
        (sound.replace("'http://etcd:2379'", ""), "like [\"https://"),
    ] {
        assert!(lease(&keys).is_err_and(|error| error.contains(words)), "{keys}");
    }
}

#[test]
fn a_default_file_may_be_missing_but_not_wrong() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("pointsman.toml");
    assert_eq!(Paths::load_or_default(&path), Ok(Paths::default()));
    std::fs::write(&path, "socket = 7").unwrap();
    assert!(Paths::load_or_default(&path).unwrap_err().to_string().contains("pointsman.toml:1"));
}

#[test]
fn no_file_in_conf_d_is_passed_over_in_silence() {
    let load = |main: &str, name: &str| {
        let folder = tempfile::tempdir().unwrap();
        std::fs::create_dir(folder.path().join("conf.d")).unwrap();
        std::fs::write(folder.path().join("conf.d").join(name), "ports = ['x']").unwrap();
        Config::parse(&folder.path().join("p.toml"), main.into(), &env())
            .map(|config| config.routers.map_or(0, |routers| routers.list.len()))
            .map_err(|error| error.to_string())
    };
    assert_eq!(load("[routers]", "edge.TOML"), Ok(1));
    assert_eq!(load("[routers]", ".edge.toml"), Ok(0));
    assert_eq!(load(NODES, "edge.toml.bak"), Ok(0));
    assert!(load("[routers]", "edge.conf").unwrap_err().contains("edge.conf: only files whose"));
    assert!(load(NODES, "edge.toml").unwrap_err().contains("add a [routers] section"));
}

#[test]
fn a_cloud_that_both_sections_use_gives_each_warning_once() {
    let mut env = env();
    env.insert("OS_INSECURE".into(), "true".into());
    env.insert("OS_CA_CERT".into(), "ca.pem".into());
    let text = "[nodes]\n[routers]\ndiscover_tag = 'router'";
    let warnings = Config::parse(Path::new("p.toml"), text.into(), &env).unwrap().warnings;
    assert_eq!(warnings.len(), 2, "{warnings:?}");
}

#[test]
fn secrets_stay_put_an_unclosed_quote_does_not_show_its_url() {
    let error = parse("[[notify]]\nurl = \"https://chat.test/hunter2?key=x\n").unwrap_err();
    assert!(error.starts_with("p.toml:2: url: ") && !error.contains("hunter2"), "{error}");
}
