//! A stand-in for the Astara appliance's API, on loopback.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use serde_json::{Value, json};

#[derive(Default)]
pub struct Inside {
    /// In the order in which the guest met them.
    pub macs: Vec<String>,
    /// The configuration in force, which a reboot loses.
    pub config: Value,
    pub refuses: bool,
    pub pushes: usize,
    /// The head of every request, in lower case.
    pub heads: String,
}

pub struct Appliance {
    pub port: u16,
    inside: Arc<Mutex<Inside>>,
}

impl Appliance {
    pub fn start(macs: Vec<String>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let inside = Arc::new(Mutex::new(Inside { macs, ..Inside::default() }));
        let weak = Arc::downgrade(&inside);
        thread::spawn(move || {
            for stream in listener.incoming().map_while(Result::ok) {
                let Some(inside) = weak.upgrade() else { break };
                serve(&stream, &inside);
            }
        });
        Self { port, inside }
    }

    pub fn inside(&self) -> MutexGuard<'_, Inside> {
        self.inside.lock().unwrap()
    }
}

fn serve(mut stream: &TcpStream, inside: &Mutex<Inside>) -> Option<()> {
    let (mut reader, mut head) = (BufReader::new(stream), String::new());
    while !head.ends_with("\r\n\r\n") {
        reader.read_line(&mut head).ok().filter(|count| *count > 0)?;
    }
    let head = head.to_lowercase();
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body).ok()?;
    let (status, text) = inside.lock().unwrap().answer(&head, &body);
    let length = text.len();
    write!(
        stream,
        "HTTP/1.1 {status} \r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{text}"
    )
    .ok()
}

impl Inside {
    fn answer(&mut self, head: &str, body: &[u8]) -> (u16, String) {
        self.heads += head;
        if head.starts_with("get /v1/system/interfaces ") {
            let interfaces = self.macs.iter().enumerate().map(|(index, mac)| {
                let name = format!("ge{index}");
                let mut networks = self.config["networks"].as_array().into_iter().flatten();
                let network = networks.find(|it| it["interface"]["ifname"] == name);
                let addresses =
                    network.map_or(json!([]), |it| it["interface"]["addresses"].clone());
                json!({"ifname": name, "lladdr": mac, "addresses": addresses, "state": "up"})
            });
            return (200, json!({"interfaces": interfaces.collect::<Value>()}).to_string());
        } else if !head.starts_with("put /v1/system/config ") {
            return (404, String::new());
        }
        self.pushes += 1;
        match serde_json::from_slice(body) {
            _ if !head.contains("content-type: application/json\r\n") => (415, String::new()),
            Ok(config) if !self.refuses => {
                self.config = config;
                (200, String::new())
            }
            _ => (422, "The config failed to validate.".into()),
        }
    }
}
