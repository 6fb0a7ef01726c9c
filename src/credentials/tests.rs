use std::fs;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;

const SAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/credentials");

fn sample(name: &str) -> String {
    fs::read_to_string(Path::new(SAMPLES).join(name)).unwrap()
}

fn env(variables: &[(&str, &str)]) -> Env {
    variables.iter().map(|&(name, value)| (name.into(), value.into())).collect()
}

/// A directory of `files`, with an empty secure.yaml to hide any that this host has.
fn directory(files: &[(&str, &str)]) -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    for (name, text) in [("secure.yaml", "")].iter().chain(files) {
        let path = directory.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    directory
}

fn find(name: Option<&str>, files: &[(&str, &str)], env: &Env) -> Result<Cloud, Error> {
    Cloud::find(name, Some(&directory(files).path().join("clouds.yaml")), env)
}

fn cloud(text: &str) -> Result<Cloud, Error> {
    find(None, &[("clouds.yaml", text)], &Env::new())
}

fn conf(text: &str, env: &Env) -> Result<IronicConf, Error> {
    let folder = directory(&[("ironic.conf", text)]);
    IronicConf::load(&ConfPaths::Default(folder.path().join("ironic.conf")), env)
}

#[track_caller]
fn assert_says<T: fmt::Debug>(outcome: Result<T, Error>, words: &str) {
    let error = outcome.unwrap_err().to_string();
    assert!(error.contains(words), "{error}");
    assert!(!error.contains("hunter2"), "{error}");
}

/// A login in the terms of expected.json.
fn flatten(auth: &Auth) -> (&'static str, Value) {
    fn owned(flat: &mut Value, kind: &str, name_key: &str, thing: &Owned) {
        match thing {
            Owned::Id(id) => flat[format!("{kind}_id")] = json!(id),
            Owned::Name(name, domain) => {
                let form = if matches!(domain, Named::Id(_)) { "id" } else { "name" };
                flat[name_key] = json!(name);
                flat[format!("{kind}_domain_{form}")] = json!(domain.to_string());
            }
        }
    }
    let login = match auth {
        Auth::None => return ("none", json!({})),
        Auth::Basic { user, password } => {
            return ("http_basic", json!({ "username": user, "password": password }));
        }
        Auth::Fixed(token) => return ("admin_token", json!({ "token": token })),
        Auth::Keystone(login) => login,
    };
    let (kind, mut flat, user) = match &login.proof {
        Proof::Password(user, None) => ("password", json!({}), Some(user)),
        Proof::Password(user, password) => {
            ("password", json!({ "password": password }), Some(user))
        }
        Proof::Token(token) => ("token", json!({ "token": token }), None),
        Proof::Application { credential, user, secret } => {
            let key =
                format!("application_credential_{}", if user.is_some() { "name" } else { "id" });
            let flat = json!({ key: credential, "application_credential_secret": secret });
            ("v3applicationcredential", flat, user.as_ref())
        }
    };
    flat["auth_url"] = json!(login.url);
    user.inspect(|user| owned(&mut flat, "user", "username", user));
    match &login.scope {
        Some(Scope::Project(project)) => owned(&mut flat, "project", "project_name", project),
        Some(Scope::System) => flat["system_scope"] = json!("all"),
        Some(Scope::Domain(_)) | None => {}
    }
    (kind, flat)
}

fn resolve(input: &Value, save: impl Fn(String) -> String) -> Result<Cloud, Error> {
    let mut env: Env = serde_json::from_value(input["env"].clone()).unwrap_or_default();
    env.extend(input["region_name"].as_str().map(|it| ("OS_REGION_NAME".into(), it.into())));
    let text = |key: &str| save(input[key].as_str().map(sample).unwrap_or_default());
    match input["section"].as_str() {
        Some(section) => {
            Cloud::from_settings(&conf(&text("file"), &env)?.section(section)?, "", &env)
        }
        None => {
            let files = [("clouds.yaml", &*text("file")), ("secure.yaml", &text("secure_file"))];
            find(input["cloud"].as_str(), &files, &env)
        }
    }
}

fn check_every_example(save: impl Fn(String) -> String) {
    let expected: Value = serde_json::from_str(&sample("expected.json")).unwrap();
    let cases = expected["cases"].as_array().unwrap();
    assert!(cases.len() > 30);
    for case in cases {
        let (id, mut want) = (case["id"].as_str().unwrap(), case["resolved"].clone());
        // The traps, where the Python libraries do what nobody meant.
        match id {
            "stray-env-hides-file" => want = cases[0]["resolved"].clone(),
            "scalar-quoted-verify" => want["verify"] = json!(false),
            "scalar-microversion" => {}
            _ if case["as_written"].is_string() => {
                want["auth"]["password"] = case["as_written"].clone()
            }
            _ => {}
        }
        let outcome = resolve(&case["input"], &save);
        assert_eq!(outcome.is_err(), want["error"].is_string(), "{id}: {outcome:?}");
        let Ok(cloud) = outcome else { continue };

        let mut auth = want["auth"].as_object().unwrap().clone();
        let endpoint = auth.remove("endpoint").unwrap_or_default();
        if auth.contains_key("project_id") {
            auth.remove("project_name");
        }
        if let Some(Value::String(url)) = auth.get_mut("auth_url") {
            *url = format!("{}/v3", url.trim_end_matches("/v3"));
        }
        assert_eq!(
            flatten(&cloud.auth),
            (want["auth_type"].as_str().unwrap(), auth.into()),
            "{id}"
        );
        assert_eq!(cloud.name, want["cloud"].as_str().unwrap_or(""), "{id}");
        assert_eq!(
            cloud.region.as_deref(),
            want["region_name"].as_str().filter(|it| !it.is_empty()),
            "{id}"
        );
        let verify = match &cloud.tls.trust {
            Trust::File(path) => json!(path),
            other => json!(*other == Trust::Host),
        };
        assert_eq!(verify, want["verify"], "{id}");
        let warned = cloud.warnings.iter().any(|it| it.contains("not checked"));
        assert_eq!(warned, verify == false, "{id}");
        assert!(!cloud.warnings.iter().any(|it| it.contains("did you mean")), "{id}");

        if want["services"].is_null() {
            let interfaces = want["valid_interfaces"].as_array().cloned();
            let interfaces = interfaces.unwrap_or(vec![json!("internal"), json!("public")]);
            assert_eq!(json!(cloud.interfaces[&Service::Baremetal]), json!(interfaces), "{id}");
            assert_eq!(
                json!(cloud.overrides.get(&Service::Baremetal)),
                want["endpoint_override"],
                "{id}"
            );
            continue;
        }
        for service in Service::ALL {
            let want = &want["services"][service.kind()];
            let interface = want["interface"].as_str().unwrap().trim_end_matches("URL");
            assert_eq!(cloud.interfaces[&service], [interface], "{id}");
            let address = want["endpoint_override"].as_str().or(endpoint.as_str());
            assert_eq!(cloud.overrides.get(&service).map(String::as_str), address, "{id}");
        }
    }
}

#[test]
fn every_example_resolves_as_recorded() {
    check_every_example(|text| text);
}

#[test]
fn every_example_survives_other_line_endings() {
    check_every_example(|text| text.replace('\n', "\r"));
    check_every_example(|text| format!("\u{feff}{}", text.replace('\n', " \r\n")));
}

#[test]
fn every_example_survives_other_letter_case() {
    check_every_example(|text| {
        let changes = [
            "clouds:",
            "auth:",
            "password:",
            "regions:",
            "http_basic",
            "internal,",
            "[nova]",
            "false",
        ];
        changes.iter().fold(text, |text, word| text.replace(word, &word.to_uppercase()))
    });
}

#[test]
fn slips_get_suggestions() {
    let kolla = sample("kolla.clouds.yaml");
    let named = |name, text: &str| find(Some(name), &[("clouds.yaml", text)], &Env::new());
    assert_says(named("Kolla-admin-sytem", &kolla), "did you mean kolla-admin-system?");
    assert_says(named("prod", &kolla), "there are kolla-admin-internal, kolla-admin-system");
    let text = kolla.replace("auth_url", "auth_uri");
    assert_says(
        named("kolla-admin-system", &text),
        "line 16: auth_uri is ignored; did you mean auth_url?",
    );
    let warnings =
        named("kolla-admin-system", &kolla.replace("cacert", "ca_cert")).unwrap().warnings;
    assert!(
        warnings[0].ends_with("line 22: ca_cert is ignored; did you mean cacert?"),
        "{warnings:?}"
    );
    assert_says(cloud("clouds: {a: {auth_type: httpbasic}}"), "did you mean http_basic?");
    assert_says(
        cloud("clouds: {a: {auth_type: v3oidcpassword}}"),
        "v3oidcpassword is not supported",
    );
}

#[test]
fn secrets_stay_put_when_a_file_is_wrong() {
    for (line, words) in [
        ("password: *hunter2", "line 4"),
        ("password: !hunter2", "line 4"),
        ("password: {hunter2}", "line 4: password must be text"),
        ("password: hunter2: x", "line 4"),
        ("password: \"hunter2", "not valid YAML"),
        ("auth_type: token\n      password hunter2", "line 4: auth_type"),
        ("endpoint: http://me:hunter2@host", "line 4: endpoint"),
        ("insecure: hunter2", "line 4: insecure"),
        ("profile: https://hunter2.test", "line 4: this profile"),
    ] {
        assert_says(cloud(&format!("clouds:\n  a:\n    auth_type: none\n    {line}\n")), words);
    }
    for (lines, words) in [
        ("password hunter2", "line 3"),
        ("password = a$hunter2", "write $$"),
        ("password = $password", "circle"),
        ("  password = hunter2", "line 2: auth_type: the next line is indented"),
    ] {
        let conf =
            conf(&format!("[service_catalog]\nauth_type = http_basic\n{lines}"), &Env::new());
        assert_says(conf.and_then(|conf| conf.cloud(&Env::new())), words);
    }
}

#[test]
fn secrets_stay_put_when_a_cloud_is_shown() {
    let text = sample("anchors.clouds.yaml");
    for name in ["prod", "keystone-token", "fixed-token", "appcred-by-name"] {
        let cloud = find(Some(name), &[("clouds.yaml", &text)], &Env::new()).unwrap();
        let shown = format!("{cloud:?} {:?}", cloud.describe());
        assert!(shown.contains("auth type") && !shown.contains("made-up"), "{shown}");
    }
    assert!(!format!("{:?}", conf(&sample("ironic.conf"), &Env::new()).unwrap()).contains("made"));
}

#[test]
fn swollen_files_are_refused_quickly() {
    let started = Instant::now();
    let chain = |count: usize, width| {
        let link = |n| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(width));
        format!("a0: &a0 x\n{}", (1..count).map(link).collect::<String>())
    };
    assert_says(cloud(&chain(20, 9)), "too much");
    assert_says(cloud(&chain(5_000, 1)), "too much");
    assert_says(cloud(&"- ".repeat(10_000)), "too deeply");
    assert_says(cloud(&"#".repeat(9 << 20)), "larger than 8 MiB");
    assert!(started.elapsed() < Duration::from_secs(10));
}

#[test]
fn files_are_found_and_layered() {
    let home = directory(&[
        (
            ".config/openstack/clouds.yml",
            "clouds: {a: {profile: p, region_name: north, username: me}}",
        ),
        (".config/openstack/secure.json", r#"{"clouds": {"a": {"auth": {"password": "x"}}}}"#),
        (
            ".config/openstack/clouds-public.yaml",
            "public-clouds: {p: {auth: {auth_url: 'https://{region_name}.test', domain_id: d}}}",
        ),
    ]);
    let mut env = env(&[("HOME", home.path().to_str().unwrap())]);
    let cloud = Cloud::find(None, None, &env).unwrap();
    let login = json!({ "auth_url": "https://north.test/v3", "username": "me", "user_domain_id": "d", "password": "x" });
    assert_eq!((flatten(&cloud.auth).1, cloud.files.len()), (login, 3));

    env.insert("OS_CLIENT_CONFIG_FILE".into(), home.path().join("typo.yaml").display().to_string());
    assert_says(Cloud::find(None, None, &env), "typo.yaml: No such file");
    assert_eq!(Cloud::find(None, Some(&cloud.files[1]), &env), Ok(cloud));
}

#[test]
fn an_endpoint_must_be_an_address() {
    for text in ["", "host:6385", "ftp://host", "http://", "http://host:port", "http://host/?a"] {
        assert_says(
            Cloud::open(Service::Baremetal, text, &Env::new()),
            "Ironic's endpoint: not an address",
        );
    }
}

#[test]
fn ironic_conf_is_read_as_oslo_config_reads_it() {
    let text = "[DEFAULT]\nname = c1\nhost = ${name}.$name\nmax_concurrent_clean = 1\n\
        [Conductor]\nworkers_pool_size = 50\nperiodic_max_workers: '3'\nMax_Concurrent_Deploy = 7\n\
        [other]\nlist = a,\n  b\n; note\n[conductor]\nworkers_pool_size = 60\nsync_power_state_workers = 1\n";
    let found = conf(text, &env(&[("OS_CONDUCTOR__SYNC_POWER_STATE_WORKERS", "2")])).unwrap();
    assert_eq!(found.host.as_deref(), Some("c1.c1"));
    assert_eq!((found.workers_pool_size, found.reserved_workers_pool_percentage), (Some(60), 5));
    assert_eq!((found.periodic_max_workers, found.sync_power_state_workers), (3, 2));
    assert_eq!((found.max_concurrent_deploy, found.max_concurrent_clean), (250, 50));
    assert!(found.warnings[0].ends_with(
        "line 8: Max_Concurrent_Deploy is ignored; did you mean max_concurrent_deploy?"
    ));
    for value in ["", "40 # small", "-1"] {
        let text = format!("[conductor]\nworkers_pool_size = {value}");
        assert_says(conf(&text, &Env::new()), "line 2: workers_pool_size: write a whole number");
    }
}

#[test]
fn ironic_conf_says_how_to_reach_the_api_or_why_it_cannot() {
    let none = Env::new();
    for (api, address) in [
        ("", "http://127.0.0.1:6385"),
        ("host_ip = ::\nport = 1\nenable_ssl_api = On", "https://[::1]:1"),
        ("unix_socket = /s\npublic_endpoint = https://a.test/", "https://a.test"),
        ("[service_catalog]\nendpoint_override = http://b.test", "http://b.test"),
    ] {
        let conf =
            conf(&format!("[DEFAULT]\nauth_strategy = noauth\n[api]\n{api}"), &none).unwrap();
        let cloud = conf.cloud(&none).unwrap();
        assert_eq!((cloud.auth, &*cloud.overrides[&Service::Baremetal]), (Auth::None, address));
        assert_eq!(conf.api_url().as_deref(), Some(address));
    }
    let reach = |text: &str| conf(text, &none).unwrap().cloud(&none);
    assert!(matches!(reach(&sample("ironic.conf")).unwrap().auth, Auth::Basic { .. }));
    assert_says(reach("[DEFAULT]\nauth_strategy = http_basic"), "only hashes");
    assert_says(reach(""), "a Keystone login");
    assert_says(reach("[DEFAULT]\nauth_strategy = noauth\n[api]\nunix_socket = /s"), "Unix socket");
}

#[test]
fn mangled_files_never_panic() {
    let scraps = Vec::from_iter(
        "\n|  |\t|: |- |&a |*a|*login|<<: |{|}|[|]|\"|'|$|${|=|#|!|?|é|\r|---".split('|'),
    );
    let samples = ["anchors.clouds.yaml", "ironic.conf"].map(sample);
    let (mut read, mut refused) = (0, 0);
    for seed in 0..2_000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let which = random.usize(..2);
        let mut text = samples[which].clone();
        for _ in 0..random.usize(1..5) {
            let start = text.floor_char_boundary(random.usize(..text.len()));
            let end = text.floor_char_boundary(start + random.usize(..8));
            text.replace_range(start..end, random.choice(&scraps).unwrap());
        }
        let outcome = match which {
            0 => find(Some("prod"), &[("clouds.yaml", &text)], &Env::new()),
            _ => conf(&text, &Env::new()).and_then(|conf| conf.cloud(&Env::new())),
        };
        match outcome {
            Ok(_) => read += 1,
            Err(Error(error)) => {
                assert!(
                    !error.contains("anchor-4") && !error.contains("012345"),
                    "{seed}: {error}"
                );
                refused += 1;
            }
        }
    }
    assert!(read > 100 && refused > 100, "{read} read, {refused} refused");
}

/// A password login, with more keys beside `auth` and inside it.
fn login_file(beside: &str, inside: &str) -> String {
    let login = "auth_url: 'http://keystone.test', user_id: me, password: x";
    format!("clouds: {{a: {{auth: {{{login}, {inside}}}, {beside}}}}}")
}

#[test]
fn the_project_and_its_domain_are_those_of_the_sdk() {
    for (beside, inside, key, value) in [
        ("project_id: beside", "project_id: inside", "project_id", "beside"),
        ("tenant_id: beside", "project_id: inside", "project_id", "inside"),
        ("", "project_id: new, tenant_id: old", "project_id", "new"),
        ("user_id: beside", "project_id: p", "user_id", "me"),
        (
            "project_domain_id: beside",
            "project_name: p, project_domain_id: d",
            "project_domain_id",
            "beside",
        ),
        ("", "project_name: p, project_domain_name: n, domain_id: d", "project_domain_id", "d"),
    ] {
        let found = cloud(&login_file(beside, inside)).unwrap();
        assert_eq!(flatten(&found.auth).1[key], value, "{beside}; {inside}");
    }
    let files = [
        ("clouds.yaml", &*login_file("project_id: beside", "")),
        ("secure.yaml", "clouds: {a: {password: y, auth: {project_id: inside}}}"),
    ];
    let login = flatten(&find(None, &files, &Env::new()).unwrap().auth).1;
    assert_eq!((&login["project_id"], &login["password"]), (&json!("beside"), &json!("x")));
    assert_says(cloud(&login_file("", "trust_id: t")), "trusts are not supported");
}

#[test]
fn the_region_of_each_service_is_that_of_the_sdk() {
    for (keys, ironic, nova) in [
        ("region_name: a, baremetal_region_name: b", "b", "a"),
        ("region_name: a, bare-metal_region_name: b", "b", "a"),
        ("region_name: 'a,b'", "a", "a"),
        ("region_name: [a, b]", "a", "a"),
        ("region_name: b, regions: [a, b]", "a", "a"),
        ("regions: [{name: a, values: {compute_region_name: c}}]", "a", "c"),
    ] {
        let found = cloud(&login_file(keys, "")).unwrap();
        let region = |service| found.listings[&service].region.as_deref().unwrap();
        assert_eq!(
            (region(Service::Baremetal), region(Service::Compute)),
            (ironic, nova),
            "{keys}"
        );
    }
    let keys = "region_name: a, baremetal_endpoint_override: 'http://{region_name}.test'";
    assert_eq!(
        cloud(&login_file(keys, "")).unwrap().overrides[&Service::Baremetal],
        "http://a.test"
    );
}

#[test]
fn the_bundle_of_requests_is_trusted_where_the_cloud_names_no_authority() {
    let both = env(&[("REQUESTS_CA_BUNDLE", "/requests"), ("CURL_CA_BUNDLE", "/curl")]);
    for (keys, env, trust) in [
        ("", &both, Trust::File("/requests".into())),
        ("", &env(&[("CURL_CA_BUNDLE", "/curl")]), Trust::File("/curl".into())),
        ("cacert: /own", &both, Trust::File("/own".into())),
        ("verify: false", &both, Trust::Anyone),
    ] {
        let found = find(None, &[("clouds.yaml", &login_file(keys, ""))], env).unwrap();
        assert_eq!(found.tls.trust, trust);
    }
}

#[test]
fn valid_interfaces_is_no_key_of_clouds_yaml() {
    let found = cloud(&login_file("valid_interfaces: internal", "")).unwrap();
    assert_eq!(found.interfaces[&Service::Compute], ["public"]);
    assert!(found.warnings[0].ends_with("write interface"));
}

#[test]
fn a_stray_character_is_named_and_the_password_is_not() {
    let with_password = |password| {
        let login =
            [("OS_AUTH_URL", "http://k.test"), ("OS_USER_ID", "a"), ("OS_PASSWORD", password)];
        Cloud::find(None, None, &env(&login))
    };
    assert_says(with_password("hunter2\r"), "OS_PASSWORD: password: it ends in a carriage return");
    assert_says(
        Cloud::find(None, None, &env(&[("OS_CLOUD", "prod\r")])),
        "OS_CLOUD: it ends in a carriage",
    );
    for (password, named) in [
        ("hunter2\n", "line end"),
        ("hunter2 ", "a space"),
        ("hunter2\u{200b}", "invisible"),
        ("“hunter2”", "quotes"),
    ] {
        let stray = with_password(password).unwrap().stray_character.unwrap();
        assert!(stray.contains(named) && !stray.contains("hunter2"), "{stray}");
    }
    assert_eq!(with_password("hunter 2é").unwrap().stray_character, None);
}
