//! Those who reach a worker's TCP port, a listener or the shm socket, and are no peers.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;

use gtest::child::{Channel, Child, nap};
use gtest::forging::{envelopes, find, reseal};
use gtest::workers::{EXACT, worker};
use gtest::{DEADLINE, payload, until};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketType};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use ucp::{Address, MapOptions, Status};
use ucs::codec::Field;
use ucs::envelope::{Format, OVERHEAD};
use uct::internals::tcp::{self, Fault, FrameHeader, Hello, Kind};

/// More than a port keeps waiting.
const IDLE: usize = 1100;
const GUEST: u64 = 1;
const REQUEST: Format = Format { name: "", magic: *b"UCq", version: 1 };

fn limit_descriptors(count: u64) {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: Some(count), ..limit }).unwrap();
}

fn resident_bytes() -> usize {
    let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
    pages.split(' ').nth(1).unwrap().parse::<usize>().unwrap() * rustix::param::page_size()
}

/// Accepts every client and takes every message, with so many descriptors.
fn serve(descriptors: &str, parent: &mut Channel) {
    limit_descriptors(descriptors.parse().unwrap());
    let (worker, mut clients, mut guests) = (worker("TLS=all"), Vec::new(), 0);
    let listener = worker.listen("127.0.0.1:0".parse().unwrap()).unwrap();
    let before = resident_bytes();
    parent.tell(worker.address().as_bytes());
    parent.tell(listener.local_addr().to_string());
    parent.hear_during(|| {
        if worker.progress() == 0 {
            nap();
        }
        clients.extend(listener.next_request().map(|request| worker.accept(request).unwrap()));
        if let Some(message) = worker.tag_claim(0, 0) {
            assert_eq!(message.info().tag, GUEST, "a stranger was served");
            guests += 1;
        }
    });
    let own_files: Result<Vec<_>, _> = (0..32).map(|_| File::open("/dev/null")).collect();
    own_files.expect("strangers leave the application some descriptors");
    assert_eq!((guests, clients.len()), (4, 2));
    let growth = resident_bytes().saturating_sub(before);
    assert!(growth < 16 << 20, "it grew by {growth} bytes");
}

fn tcp_address(address: &Address) -> tcp::Address {
    tcp::ADDRESS.unpack(&address.as_bytes()[find(address.as_bytes(), b"UAt")]).unwrap()
}

fn hello(version: u8, to: u128) -> Vec<u8> {
    let mut bytes = Vec::new();
    Hello { magic: tcp::MAGIC, version, shared: 0, from: 7, to }.append_to(&mut bytes);
    bytes
}

/// A message with the tag 0, if it came after a right hello.
fn eager_frame() -> Vec<u8> {
    [FrameHeader::new(Kind::Message, 1, 8).to_bytes(), [0; 8]].concat()
}

fn request(format: Format, len: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    format.seal(&mut bytes, |out| out.resize(OVERHEAD + len, 0xff));
    bytes
}

/// What the other end says before it closes.
fn last_words(mut socket: File) -> Vec<u8> {
    net::sockopt::set_socket_timeout(&socket, net::sockopt::Timeout::Recv, Some(DEADLINE)).unwrap();
    let mut words = Vec::new();
    if let Err(error) = socket.read_to_end(&mut words) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
    words
}

fn besiege(argument: &str, _: &mut Channel) {
    limit_descriptors(2048);
    let (port, descriptors) = argument.split_once(' ').unwrap();
    let mut server = Child::start(serve, descriptors);
    let address = Address::from_bytes(&server.hear()).unwrap();
    let listener: SocketAddr = String::from_utf8(server.hear()).unwrap().parse().unwrap();
    let (packed, tcp) = (address.as_bytes(), tcp_address(&address));
    let say = |bytes: &[u8]| {
        let mut socket = File::from(match port {
            "tcp" => OwnedFd::from(TcpStream::connect(tcp.socket()).unwrap()),
            "listener" => TcpStream::connect(listener).unwrap().into(),
            _ => {
                let id =
                    u128::from_le_bytes(*packed[..find(packed, b"UAs").end].last_chunk().unwrap());
                let name = SocketAddrUnix::new_abstract_name(format!("ucr-{id:032x}").as_bytes());
                let socket = net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
                net::connect(&socket, &name.unwrap()).unwrap();
                socket
            }
        });
        socket.write_all(bytes).unwrap();
        socket
    };

    let wrong_hello = [hello(tcp::VERSION, tcp.token ^ 1), eager_frame()].concat();
    let huge = FrameHeader::new(Kind::Message, 1, u32::MAX as usize).to_bytes();
    let (half, refused) = match port {
        "tcp" => {
            (wrong_hello[..20].to_vec(), [hello(tcp::VERSION, tcp.token), huge.into()].concat())
        }
        // A sound header for the longest request, and one for more.
        "listener" => (
            request(REQUEST, 4120)[..OVERHEAD + 1].into(),
            request(REQUEST, 1 << 24)[..OVERHEAD].into(),
        ),
        // A greeting with no memory.
        _ => (Vec::new(), [&[1, 0][..], &[0xff; 20]].concat()),
    };
    let foreign = [b"GET / HTTP/1.1\r\n\r\n".to_vec(), payload(1, 4096), vec![0xff; 64]];
    for bytes in foreign.iter().chain([&wrong_hello, &refused]) {
        last_words(say(bytes));
    }
    let _idle: Vec<_> = (0..IDLE).map(|index| say(&half[..half.len() * (index % 2)])).collect();

    for client in ["TLS=tcp", "TLS=sm"].map(worker) {
        // On the port that is besieged, each comes after all the strangers.
        for endpoint in [client.connect(&address), client.connect_to_listener(listener, &[])] {
            let send = endpoint.unwrap().tag_send_sync(GUEST, "a guest");
            assert!(send.wait_for(DEADLINE));
            send.wait().0.unwrap();
        }
    }
    server.tell("done");
    server.await_success(nap);
}

fn strangers_cost_little_and_keep_no_client_out(port: &str) {
    // The usual limit, which strangers alone could reach, and one that they cannot.
    for descriptors in [1024, 2048] {
        Child::run(besiege, &format!("{port} {descriptors}"));
    }
}

gtest::for_each_variant! {
    [tcp_port: "tcp", listener: "listener", shm_socket: "shm"]
    [strangers_cost_little_and_keep_no_client_out]
}

/// Sends `bytes` to `address`, and returns what `worker` says before it closes the connection.
fn answer_to(worker: &ucp::Worker, address: SocketAddr, bytes: &[u8]) -> Vec<u8> {
    let mut socket = TcpStream::connect(address).unwrap();
    socket.write_all(bytes).unwrap();
    socket.set_nonblocking(true).unwrap();
    let mut words = Vec::new();
    until("the connection to close", || {
        worker.progress();
        socket
            .read_to_end(&mut words)
            .err()
            .is_none_or(|e| e.kind() != std::io::ErrorKind::WouldBlock)
    });
    words
}

#[test]
fn a_tcp_port_checks_every_bit_of_its_secret() {
    let worker = worker("TLS=tcp");
    let address = tcp_address(worker.address());
    let answer = |hello| answer_to(&worker, address.socket(), &[hello, eager_frame()].concat());
    let fault = |fault: Fault| FrameHeader::new(Kind::Fault, fault as u8, 0).to_bytes();
    for bit in 0..128 {
        assert_eq!(answer(hello(tcp::VERSION, address.token ^ 1 << bit)), fault(Fault::WrongToken));
    }
    assert_eq!(answer(hello(tcp::VERSION + 1, address.token)), fault(Fault::WrongVersion));
    assert!(worker.tag_probe(0, EXACT).is_none());

    let mut peer = TcpStream::connect(address.socket()).unwrap();
    peer.write_all(&[hello(tcp::VERSION, address.token), eager_frame()].concat()).unwrap();
    until("the message", || worker.progress() == 0 && worker.tag_probe(0, EXACT).is_some());
}

/// `packed`, with the version of the envelopes from the `first` on raised.
fn later(packed: &[u8], first: usize) -> Vec<u8> {
    let mut bytes = packed.to_vec();
    envelopes(packed).into_iter().skip(first).for_each(|envelope| bytes[envelope.start + 3] += 1);
    reseal(&mut bytes);
    bytes
}

#[track_caller]
fn assert_names(error: ucp::Error, name: &str) {
    let words = format!("the {name} has format version 2, and this library reads version 1");
    assert!(error.to_string().contains(&words), "{error}");
}

#[test]
fn later_versions_are_refused_by_name() {
    let worker = worker("TLS=self,sm,tcp");
    let (context, address) = (worker.context(), worker.address());
    assert_names(Address::from_bytes(&later(address.as_bytes(), 0)).unwrap_err(), "worker address");
    let of_later_transports = Address::from_bytes(&later(address.as_bytes(), 1)).unwrap();
    for name in ["self address", "shm address", "tcp address"] {
        assert_names(worker.connect(&of_later_transports).unwrap_err(), name);
    }
    let key = context.map(8, MapOptions::default()).unwrap().pack_key();
    let refused = worker.connect(address).unwrap().unpack_key(&later(&key, 0));
    assert_names(refused.unwrap_err(), "remote key");
    let exported = request(Format { magic: *b"UEp", version: 2, ..REQUEST }, 17);
    assert_names(context.import(&exported).unwrap_err(), "exported mapping");

    // A later client is answered in our version, which lets it name the difference as we do.
    let listener = worker.listen("127.0.0.1:0".parse().unwrap()).unwrap();
    let asked = request(Format { version: 2, ..REQUEST }, 24);
    let rejection = answer_to(&worker, listener.local_addr(), &asked);
    assert_eq!(rejection, request(Format { magic: *b"UCa", ..REQUEST }, 0));

    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let flush = worker.connect_to_listener(server.local_addr().unwrap(), &[]).unwrap().flush();
    let (mut socket, _) = server.accept().unwrap();
    socket.write_all(&later(&rejection, 0)).unwrap();
    assert!(flush.wait_for(DEADLINE));
    let error = flush.wait().unwrap_err();
    assert_eq!(error.status(), Status::Unsupported);
    assert_names(error, "answer of a listener");
}
