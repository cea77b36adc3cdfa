//! A TCP relay on loopback that counts bytes and breaks connections.

use crate::world::{World, own_address};
use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

/// One direction of all connections.
pub struct Flow {
    pub bytes: AtomicU64,
    /// The connection that would carry the total beyond this is closed instead, once.
    pub break_at: AtomicU64,
    /// The connection that carries these bytes passes them on and is then closed, once.
    pub break_behind: std::sync::Mutex<Option<&'static [u8]>>,
    /// While this is set, bytes wait, and no connection learns of it.
    pub stalls: AtomicBool,
}

pub struct Relay {
    pub address: SocketAddr,
    pub url: String,
    /// An access file that leads through the relay.
    pub access: String,
    pub up: Arc<Flow>,
    pub down: Arc<Flow>,
    pub connections: Arc<AtomicU64>,
    /// While this is set, nothing passes.
    pub cut: Arc<AtomicBool>,
    /// Sets `cut` when a connection is broken.
    pub cuts_at_break: Arc<AtomicBool>,
}

impl Relay {
    pub fn to(world: &World) -> Self {
        let relay = Self::to_address(world.address);
        let text = format!("url = '{}'\ntoken = '{}'", relay.url, world.access().token);
        Self { access: world.write(&format!("{}.toml", relay.address), text), ..relay }
    }

    pub fn to_address(target: SocketAddr) -> Self {
        let address = own_address();
        let listener = TcpListener::bind(address).unwrap();
        let flow = || {
            Arc::new(Flow {
                bytes: 0.into(),
                break_at: u64::MAX.into(),
                break_behind: None.into(),
                stalls: false.into(),
            })
        };
        let relay = Self {
            address,
            url: format!("http://{address}"),
            access: String::new(),
            up: flow(),
            down: flow(),
            connections: Arc::default(),
            cut: Arc::default(),
            cuts_at_break: Arc::default(),
        };
        let (flows, switches) =
            ([relay.up.clone(), relay.down.clone()], [relay.cut.clone(), relay.cuts_at_break.clone()]);
        let connections = relay.connections.clone();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                connections.fetch_add(1, SeqCst);
                connect(client, target, &flows, &switches);
            }
        });
        relay
    }
}

fn connect(client: TcpStream, target: SocketAddr, flows: &[Arc<Flow>; 2], switches: &[Arc<AtomicBool>; 2]) {
    let Ok(server) = TcpStream::connect(target) else { return };
    for ((from, to), flow) in [(&client, &server), (&server, &client)].into_iter().zip(flows.clone()) {
        let (mut from, mut to, [cut, cuts_at_break]) =
            (from.try_clone().unwrap(), to.try_clone().unwrap(), switches.clone());
        to.set_nodelay(true).ok();
        std::thread::spawn(move || {
            let mut buffer = vec![0; 64 << 10];
            while let Ok(length @ 1..) = from.read(&mut buffer) {
                while flow.stalls.load(SeqCst) {
                    std::thread::sleep(std::time::Duration::from_millis(5));
                }
                let has =
                    |bytes: &mut &[u8]| buffer[..length].windows(bytes.len()).any(|part| part == *bytes);
                if flow.break_behind.lock().unwrap().take_if(has).is_some() {
                    from.shutdown(Shutdown::Both).and_then(|()| to.write_all(&buffer[..length])).ok();
                    break;
                }
                let total = flow.bytes.fetch_add(length as u64, SeqCst) + length as u64;
                if flow
                    .break_at
                    .fetch_update(SeqCst, SeqCst, |limit| (total > limit).then_some(u64::MAX))
                    .is_ok()
                {
                    cut.fetch_or(cuts_at_break.load(SeqCst), SeqCst);
                    break;
                } else if cut.load(SeqCst) || to.write_all(&buffer[..length]).is_err() {
                    break;
                }
            }
            [from, to].map(|stream| stream.shutdown(Shutdown::Both).ok())
        });
    }
}
