//! What is said before a connection exists: to and by a listener, in the hello of tcp, in the
//! greeting of shm, and in the datagrams of rc. The first byte chooses which.
#![no_main]

use std::cell::RefCell;
use std::io::{IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};

use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketType,
};
use ucp::{Address, Worker};
use ucr_fuzz::tcp::{Socket, TOKEN, hello_to};
use ucr_fuzz::user::{Host, User};
use ucr_fuzz::{BREAK, begin, find, forge, forms_of, rc, reseal, settle, steps, worker};
use ucs::envelope::{Format, OVERHEAD};
use uct::internals::tcp;

const REQUEST: u8 = 0;
const ANSWER: u8 = 1;
const HELLO: u8 = 2;
const GREETING: u8 = 3;
const DATAGRAMS: u8 = 4;
/// The id of the shm interface that we pretend to be.
const INTERFACE: u128 = 7;

struct World {
    tcp: Host,
    shm: Host,
    rc: Host,
    /// Our own ports, and what real workers have said to them.
    listener: TcpListener,
    unix_listener: OwnedFd,
    port: RefCell<rc::Port>,
    request: Vec<u8>,
    server: Worker,
}

thread_local!(static WORLD: &'static World = Box::leak(Box::new(World::new())));

fn unix_socket(interface: u128) -> (OwnedFd, SocketAddrUnix) {
    let name = SocketAddrUnix::new_abstract_name(format!("ucr-{interface:032x}").as_bytes());
    (net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap(), name.unwrap())
}

/// Writes `bytes` in two parts, the first of which has the length `first`.
fn write_in_two(socket: &mut Socket, bytes: &[u8], first: u8, worker: &Worker) {
    let (first, rest) = bytes.split_at(bytes.len().min(first.into()));
    for part in [first, rest] {
        socket.write(part);
        settle(worker);
    }
}

impl World {
    fn new() -> Self {
        let [tcp, shm, rc] = ["TLS=tcp", "TLS=sm", "TLS=rc"].map(Host::new);
        let (listener, client) = (TcpListener::bind("127.0.0.1:0").unwrap(), worker(&tcp.context));
        let _endpoint = client.connect_to_listener(listener.local_addr().unwrap(), b"data");
        let mut request = vec![0; 4096];
        settle(&client);
        let len = listener.accept().unwrap().0.read(&mut request).unwrap();
        request.truncate(len);
        listener.set_nonblocking(true).unwrap();

        let (unix_listener, name) = unix_socket(INTERFACE);
        net::bind(&unix_listener, &name).and_then(|()| net::listen(&unix_listener, 8)).unwrap();
        let port = rc::Port::open(&rc::address_in(worker(&rc.context).address().as_bytes())).into();
        Self { server: worker(&tcp.context), tcp, shm, rc, listener, unix_listener, port, request }
    }

    fn answer(&self) -> Vec<u8> {
        let mut answer = Vec::new();
        Format { name: "", magic: *b"UCa", version: 1 }
            .seal(&mut answer, |out| out.extend(self.server.address().as_bytes()));
        answer
    }

    fn address(&self) -> SocketAddr {
        self.listener.local_addr().unwrap()
    }

    fn accept_all(&self) -> Vec<Socket> {
        std::iter::from_fn(|| Some(Socket::new(self.listener.accept().ok()?.0))).collect()
    }

    /// Each step is a client.
    fn ask_listener(&self, user: &mut User<'_>, cut: u8, input: &[u8]) {
        let listener = user.worker.listen("127.0.0.1:0".parse().unwrap()).unwrap();
        let mut sockets = Vec::new();
        for step in steps(input).take(3) {
            let mut socket = Socket::dial(listener.local_addr());
            write_in_two(&mut socket, &forge(step, &self.request), cut, &user.worker);
            if let Some(request) = listener.next_request() {
                assert!(request.data().len() <= 4096);
                user.endpoint.replace(user.worker.accept(request).ok());
                user.act(6, 1);
                settle(&user.worker);
            }
            sockets.push(socket);
        }
    }

    fn answer_client(&self, user: &mut User<'_>, cut: u8, input: &[u8]) {
        user.endpoint.replace(user.worker.connect_to_listener(self.address(), &[]).ok());
        user.act(17, 0);
        settle(&user.worker);
        for mut socket in self.accept_all() {
            write_in_two(&mut socket, &forge(input, &self.answer()), cut, &user.worker);
        }
        settle(&self.server);
    }

    /// Each step is a connection. With an odd `cut`, they cross one of the worker's own.
    fn say_hello(&self, user: &mut User<'_>, cut: u8, input: &[u8]) {
        if cut % 2 == 1 {
            let mut ours = self.server.address().as_bytes().to_vec();
            let place = find(&ours, b"UAt");
            let token = if cut & 2 == 0 { TOKEN } else { !TOKEN };
            ours[place]
                .copy_from_slice(&tcp::ADDRESS.pack(&tcp::Address::new(token, self.address())));
            reseal(&mut ours);
            user.endpoint.replace(user.worker.connect(&Address::from_bytes(&ours).unwrap()).ok());
        }
        let ((address, hello), mut sockets) =
            (hello_to(user.worker.address().as_bytes()), self.accept_all());
        for step in steps(input).take(3) {
            user.act(6, 1);
            let mut socket = Socket::dial(address);
            write_in_two(&mut socket, &forge(step, &hello), cut, &user.worker);
            sockets.push(socket);
        }
        for socket in sockets {
            drop(socket);
            settle(&user.worker);
        }
    }

    /// What a real worker sends when it connects over shm, with the worker.
    fn capture_greeting(&self) -> (Vec<u8>, Vec<OwnedFd>, (Worker, OwnedFd)) {
        let peer = worker(&self.shm.context);
        let mut ours = peer.address().as_bytes().to_vec();
        let end = find(&ours, b"UAs").end;
        ours[end - 16..end].copy_from_slice(&INTERFACE.to_le_bytes());
        reseal(&mut ours);
        drop(peer.connect(&Address::from_bytes(&ours).unwrap()).unwrap().tag_send(1, "greeting"));
        let socket = net::accept(&self.unix_listener).unwrap();
        let (mut bytes, mut space) = ([0; 64], [MaybeUninit::uninit(); 128]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let parts = &mut [IoSliceMut::new(&mut bytes)];
        let len = net::recvmsg(&socket, parts, &mut control, RecvFlags::empty()).unwrap().bytes;
        let Some(RecvAncillaryMessage::ScmRights(files)) = control.drain().next() else {
            panic!("a greeting comes with files")
        };
        (bytes[..len].to_vec(), files.collect(), (peer, socket))
    }

    /// Each step is a packet, and the pairs of bits of `choice` pick the files that come with it.
    fn greet(&self, user: &mut User<'_>, choice: u8, input: &[u8]) {
        let (greeting, files, _peer) = self.capture_greeting();
        let theirs = user.worker.address().as_bytes();
        let interface = theirs[..find(theirs, b"UAs").end].last_chunk().unwrap();
        let (socket, name) = unix_socket(u128::from_le_bytes(*interface));
        net::connect(&socket, &name).unwrap();
        let offered = [files[0].as_fd(), files[1].as_fd(), self.listener.as_fd()];
        let chosen = (0..4).filter_map(|pair| offered.get(usize::from(choice >> (2 * pair) & 3)));
        let chosen: Vec<_> = chosen.copied().collect();
        for step in steps(input).take(3) {
            let mut space = [MaybeUninit::uninit(); 128];
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(&chosen));
            let (bytes, flags) =
                (forge(step, &greeting), SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
            _ = net::sendmsg(&socket, &[IoSlice::new(&bytes)], &mut control, flags);
            settle(&user.worker);
        }
    }

    /// Each step is a datagram, whose sample is a request that names the connection once there is
    /// one. The bits of `choice` say which go to the beacon.
    fn send_datagrams(&self, user: &mut User<'_>, choice: u8, input: &[u8]) {
        let (address, mut port) =
            (rc::address_in(user.worker.address().as_bytes()), self.port.borrow_mut());
        let mut sample = port.request(&address);
        if choice >> 7 == 1 {
            let mut ours = user.worker.address().as_bytes().to_vec();
            let place = find(&ours, b"UAr");
            ucs::codec::Field::put(&sample.from, &mut &mut ours[place][OVERHEAD..]);
            reseal(&mut ours);
            user.endpoint.replace(user.worker.connect(&Address::from_bytes(&ours).unwrap()).ok());
        }
        for (index, step) in steps(input).take(7).enumerate() {
            sample.target = port.receive_datagram().map_or(sample.target, |theirs| theirs.source);
            let to = if choice >> index & 1 == 1 { address.beacon } else { address.wireup };
            port.send_datagram(to, &forge(step, &rc::DATAGRAM.pack(&sample)));
            settle(&user.worker);
        }
    }
}

fn seeds() -> Vec<Vec<u8>> {
    let world = WORLD.with(|world| *world);
    let server = world.server.address().as_bytes();
    let address = rc::address_in(worker(&world.rc.context).address().as_bytes());
    let request = rc::DATAGRAM.pack(&world.port.borrow_mut().request(&address));
    let samples = [
        ([REQUEST, 9], world.request.clone()),
        ([ANSWER, 9], world.answer()),
        ([HELLO, 8], hello_to(server).1),
        ([HELLO, 9], hello_to(server).1),
        ([GREETING, 0b11_11_01_00], world.capture_greeting().0),
        ([DATAGRAMS, 0], request.clone()),
    ];
    let forms = |(front, sample): ([u8; 2], Vec<u8>)| {
        forms_of(&sample).map(|form| [&front[..], &form].concat())
    };
    let mut seeds: Vec<_> = samples.into_iter().flat_map(forms).collect();
    let [_, valid] = forms_of(&request);
    for kind in 1..=10 {
        let mut other = valid.clone();
        other[1 + OVERHEAD] = kind ^ request[OVERHEAD];
        let seed = |choice| [&[DATAGRAMS, choice][..], &valid, &BREAK, &other].concat();
        seeds.extend([0, 2, 0x81].map(seed));
    }
    seeds
}

libfuzzer_sys::fuzz_target!(init: begin(seeds), |input: &[u8]| WORLD.with(|world| {
    type Feed = fn(&World, &mut User<'_>, u8, &[u8]);
    let [kind, detail, input @ ..] = input else { return };
    let (host, feed): (_, Feed) = match *kind {
        REQUEST => (&world.tcp, World::ask_listener),
        ANSWER => (&world.tcp, World::answer_client),
        HELLO => (&world.tcp, World::say_hello),
        GREETING => (&world.shm, World::greet),
        DATAGRAMS => (&world.rc, World::send_datagrams),
        _ => return,
    };
    let run = || {
        let mut user = User::new(host);
        feed(world, &mut user, *detail, input);
        user.finish();
        world.accept_all();
    };
    if *kind == DATAGRAMS { rc::within_share(run) } else { run() }
}));
