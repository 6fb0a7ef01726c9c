use std::fs;
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig, ServerConnection, StreamOwned};
use tempfile::TempDir;

use super::tls::{Settings, Trust};
use super::*;

const PATIENCE: Duration = Duration::from_secs(20);
const OK: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";

/// Runs `script` on the first connection to a new port. Gives the address, without a scheme.
fn serve<T: Send + 'static>(
    script: impl FnOnce(TcpStream, TcpListener) -> T + Send + 'static,
) -> (String, JoinHandle<T>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    (address, thread::spawn(move || script(listener.accept().unwrap().0, listener)))
}

/// Reads a request's head and sends `answer`. Gives the head, or as much of it as came.
fn answer(stream: &mut (impl Read + Write), answer: &[u8]) -> String {
    let (mut head, mut byte) = (String::new(), [0]);
    while !head.ends_with("\r\n\r\n") && stream.read_exact(&mut byte).is_ok() {
        head.push(byte[0].into());
    }
    let _ = stream.write_all(answer);
    head
}

fn request(method: &str, url: String) -> Request {
    ureq::http::Request::builder().method(method).uri(url).body(Vec::new()).unwrap()
}

fn send(method: &str, address: &str, timeout: Duration) -> Result<Response, NoAnswer> {
    Client::plain().send(request(method, format!("http://{address}/")), timeout)
}

#[track_caller]
fn assert_fails(outcome: Result<Response, NoAnswer>, kind: &str, words: &str) {
    let error = format!("{:?}", outcome.unwrap_err());
    assert!(error.starts_with(kind) && error.contains(words), "{error}");
}

#[test]
fn a_refusal_is_read_even_if_the_server_closes_before_it_has_the_body() {
    let upload = |reply: &'static [u8]| {
        let (address, _) = serve(move |mut stream, _| answer(&mut stream, reply));
        let large = request("PUT", format!("http://{address}/")).map(|_| vec![0; 32 << 20]);
        Client::plain().send(large, PATIENCE)
    };
    let response = upload(b"HTTP/1.1 413 X\r\nContent-Length: 3\r\n\r\nwhy").unwrap();
    assert_eq!((response.status().as_u16(), &response.body()[..]), (413, &b"why"[..]));
    assert_fails(upload(b""), "Lost", "no answer");
}

#[test]
fn redirects_and_errors_come_back_as_they_are() {
    for (method, status) in [("POST", 302), ("GET", 307), ("DELETE", 409), ("PUT", 503)] {
        let reply = format!("HTTP/1.1 {status} X\r\nLocation: /b\r\nContent-Length: 3\r\n\r\nwhy");
        let (address, server) = serve(move |mut stream, _| answer(&mut stream, reply.as_bytes()));
        let response = send(method, &address, PATIENCE).unwrap();
        assert_eq!((response.status().as_u16(), &response.body()[..]), (status, &b"why"[..]));
        assert!(server.join().unwrap().contains(USER_AGENT));
    }
}

#[test]
fn a_refused_connection_is_not_sent() {
    // The near end of a connection holds a port on which nothing listens.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let held = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    assert_fails(
        send("PUT", &held.local_addr().unwrap().to_string(), PATIENCE),
        "NotSent",
        "refused",
    );
}

#[test]
fn a_closed_connection_is_lost_and_not_tried_again() {
    for reply in [&b""[..], &OK[..OK.len() - 1]] {
        let (address, server) =
            serve(move |mut stream, listener| (answer(&mut stream, reply), listener));
        assert_fails(send("GET", &address, PATIENCE), "Lost", &address);
        let (_, listener) = server.join().unwrap();
        listener.set_nonblocking(true).unwrap();
        assert!(listener.accept().is_err());
    }
}

#[test]
fn silence_is_lost_unless_it_comes_in_the_handshake() {
    for (scheme, kind) in [("http", "Lost"), ("https", "NotSent")] {
        let (address, _) = serve(|mut stream, _| io::copy(&mut stream, &mut io::sink()));
        let request = request("PUT", format!("{scheme}://{address}/"));
        assert_fails(
            Client::plain().send(request, Duration::from_secs(1)),
            kind,
            "timed out after 1s",
        );
    }
}

#[test]
fn a_trickle_does_not_outlast_the_timeout() {
    let (address, _) = serve(|mut stream, _| {
        answer(&mut stream, b"HTTP/1.1 200 OK\r\nContent-Length: 500\r\n\r\n");
        (0..500).try_for_each(|_| {
            thread::sleep(Duration::from_millis(20));
            stream.write_all(b"x")
        })
    });
    assert_fails(send("GET", &address, Duration::from_secs(1)), "Lost", "timed out");
}

#[test]
fn an_endless_body_is_cut_off() {
    let (address, server) = serve(|mut stream, _| {
        answer(&mut stream, b"HTTP/1.1 200 OK\r\n\r\n");
        io::copy(&mut io::repeat(b'x').take(8 * limits::RESPONSE_BYTES), &mut stream)
    });
    assert_fails(send("GET", &address, PATIENCE), "Lost", "larger than 16 MiB");
    assert!(server.join().unwrap().is_err());
}

#[test]
fn reads_share_a_connection_and_a_change_gets_its_own() {
    let (address, server) = serve(|mut first, listener| {
        [
            answer(&mut first, OK),
            answer(&mut first, OK),
            answer(&mut listener.accept().unwrap().0, OK),
        ]
    });
    let client = Client::plain();
    for method in ["GET", "GET", "PUT"] {
        client.send(request(method, format!("http://{address}/")), PATIENCE).unwrap();
    }
    assert_eq!(server.join().unwrap().map(|head| head[..3].to_owned()), ["GET", "GET", "PUT"]);
}

#[test]
fn a_proxy_is_used_for_any_host_but_loopback() {
    let (target, server) = serve(|mut stream, _| answer(&mut stream, OK));
    let (proxy, tunnels) = serve(|mut stream, listener| {
        let heads = [answer(&mut stream, b"HTTP/1.1 200 OK\r\n\r\n"), answer(&mut stream, OK)];
        answer(&mut listener.accept().unwrap().0, b"HTTP/1.1 403 No\r\n\r\n");
        heads
    });
    let send = |host: &str| {
        let env = [("http_proxy".into(), proxy.clone())];
        let client = Client::new(&Settings::default(), Proxies::from_env(&env.into()).unwrap());
        client.unwrap().send(request("PUT", format!("http://{host}/a")), PATIENCE)
    };
    assert_eq!(send("ironic.test:6385").unwrap().body(), b"ok");
    assert_fails(send("ironic.test:6385"), "NotSent", "through the proxy");
    let [connect, inner] = tunnels.join().unwrap();
    assert!(connect.starts_with("CONNECT ironic.test:6385 ") && inner.starts_with("PUT /a "));
    assert_eq!(send(&target).unwrap().body(), b"ok");
    assert!(server.join().unwrap().starts_with("PUT /a "));
}

/// A certificate authority, with ca.pem, client.pem, client.key and other.key on disk.
struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    directory: TempDir,
}

impl Authority {
    fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let this = Self { issuer, directory: tempfile::tempdir().unwrap() };
        let (cert, key) = this.issue("client.test");
        for (name, pem) in [
            ("ca.pem", this.issuer.pem()),
            ("client.pem", cert.pem()),
            ("client.key", key.serialize_pem()),
            ("other.key", KeyPair::generate().unwrap().serialize_pem()),
        ] {
            fs::write(this.directory.path().join(name), pem).unwrap();
        }
        this
    }

    fn issue(&self, name: &str) -> (rcgen::Certificate, KeyPair) {
        let key = KeyPair::generate().unwrap();
        (
            CertificateParams::new([name.to_owned()])
                .unwrap()
                .signed_by(&key, &self.issuer)
                .unwrap(),
            key,
        )
    }

    fn settings(&self, ca: &str, key: Option<&str>) -> Settings {
        let path = |name| self.directory.path().join(name);
        Settings {
            trust: Trust::File(path(ca)),
            identity: key.map(|key| (path("client.pem"), path(key))),
        }
    }

    /// Calls a server that has a certificate for `name` and, if `mutual`, wants one in return.
    fn call(&self, name: &str, mutual: bool, settings: &Settings) -> Result<Response, NoAnswer> {
        let mut roots = RootCertStore::empty();
        roots.add(self.issuer.der().clone()).unwrap();
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
        let clients = match mutual {
            true => verifier.build().unwrap(),
            false => WebPkiClientVerifier::no_client_auth(),
        };
        let (cert, key) = self.issue(name);
        let config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_client_cert_verifier(clients)
            .with_single_cert(vec![cert.into()], key.serialize_der().try_into().unwrap());
        let connection = ServerConnection::new(Arc::new(config.unwrap())).unwrap();
        let (address, _) = serve(|stream, _| answer(&mut StreamOwned::new(connection, stream), OK));
        let client = Client::new(settings, Proxies::default()).unwrap();
        client.send(request("PUT", format!("https://{address}/")), PATIENCE)
    }
}

#[test]
fn a_server_must_be_trusted_unless_checks_are_off() {
    let ca = Authority::new();
    let trusting = ca.settings("ca.pem", None);
    assert_eq!(ca.call("127.0.0.1", false, &trusting).unwrap().body(), b"ok");
    assert_fails(ca.call("other.test", false, &trusting), "NotSent", "not valid for name");
    assert_fails(
        ca.call("127.0.0.1", false, &Settings::default()),
        "NotSent",
        "name its CA in cacert",
    );
    let insecure = Settings { trust: Trust::Anyone, identity: None };
    assert_eq!(ca.call("other.test", false, &insecure).unwrap().body(), b"ok");
}

#[test]
fn a_client_certificate_is_presented() {
    let ca = Authority::new();
    let with = ca.call("127.0.0.1", true, &ca.settings("ca.pem", Some("client.key")));
    assert_eq!(with.unwrap().body(), b"ok");
    assert!(ca.call("127.0.0.1", true, &ca.settings("ca.pem", None)).is_err());
}

#[test]
fn bad_tls_files_are_refused_at_load() {
    let ca = Authority::new();
    for (file, key, words) in [
        ("ca.pem", Some("other.key"), "other.key does not belong to the certificate"),
        ("ca.pem", Some("client.pem"), "client.pem holds no unencrypted private key"),
        ("client.key", None, "client.key holds no certificate"),
        ("absent.pem", None, "absent.pem: No such file"),
    ] {
        let error = Client::new(&ca.settings(file, key), Proxies::default()).err().unwrap();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn a_folder_of_authorities_is_read_as_openssl_reads_it() {
    let ca = Authority::new();
    let folder = ca.directory.path();
    let settings = Settings { trust: Trust::File(folder.into()), identity: None };
    assert!(Tls::load(&settings).err().unwrap().contains("openssl rehash"));
    std::os::unix::fs::symlink("ca.pem", folder.join("5ed36f99.0")).unwrap();
    let config = Tls::load(&settings).unwrap().config().unwrap();
    let ureq::tls::RootCerts::Specific(roots) = config.root_certs() else { panic!("no roots") };
    let roots: Vec<_> = roots.iter().map(|root| root.der()).collect();
    assert_eq!(roots, [&ca.issuer.der()[..]]);
}
