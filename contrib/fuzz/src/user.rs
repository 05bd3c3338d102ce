//! A worker and an application that uses it as an input says, and checks what became of its memory.

use std::cell::RefCell;
use std::rc::Rc;

use ucp::{
    Access, AmMessage, Atomic, Context, Endpoint, MapOptions, Mapping, ReadRequest, RecvRequest,
    RemoteKey, Slice, Worker,
};

/// How many things [`User::act`] can do.
pub const ACTS: u8 = 20;
const LENGTHS: [usize; 6] = [0, 8, 100, 600, 3000, 70_000];
const MAPPED: usize = 80_000;
const GUARD: [u8; 32] = [0xee; 32];

type Guarded = Slice<Vec<u8>>;

fn guarded(len: usize) -> Guarded {
    let bytes = [&GUARD[..], &vec![0; len], &GUARD].concat();
    Slice::new(bytes, GUARD.len()..GUARD.len() + len).unwrap()
}

fn check_guards(bytes: &[u8]) {
    assert!(bytes.starts_with(&GUARD) && bytes.ends_with(&GUARD), "a buffer was overrun");
}

/// A context with the mappings 0 to 2, which peers may write, and 3, which they may not.
pub struct Host {
    pub context: Context,
    mappings: [Mapping; 4],
}

impl Host {
    /// With `KEY_MODE=caller KEY_ADDRESSING=offset`, an input can name the mappings.
    pub fn new(settings: &str) -> Self {
        let context = crate::context(settings);
        let key = |key| MapOptions::default().key(key);
        let middle = guarded(MAPPED).into_inner().leak().as_mut_ptr().wrapping_add(GUARD.len());
        let mappings = [
            context.map(MAPPED, key(0)),
            context.map_owned(vec![0; MAPPED], key(1)),
            // SAFETY: the bytes are leaked, and no reference to them is kept.
            unsafe { context.map_borrowed(middle, MAPPED, key(2)) },
            context.map_owned(vec![0; GUARD.len()], MapOptions::new(Access::READ).key(3)),
        ];
        Self { mappings: mappings.map(Result::unwrap), context }
    }

    fn check(&self) {
        let (middle, mut kept) = (self.mappings[2].as_ptr(), GUARD);
        for guard in [middle.wrapping_sub(GUARD.len()), middle.wrapping_add(MAPPED)] {
            // SAFETY: it is one of the guards that `new` leaked with the mapping.
            check_guards(&unsafe { guard.cast::<[u8; GUARD.len()]>().read() });
        }
        self.mappings[3].read(0, &mut kept).unwrap();
        assert_eq!(kept, [0; GUARD.len()], "a peer wrote without the right");
    }
}

/// Cancels a request if told to. Otherwise checks that it is complete, and has kept to its buffer.
type Started = Box<dyn FnMut(bool)>;

pub struct User<'a> {
    host: &'a Host,
    pub worker: Worker,
    /// Set by the first active message, if not before.
    pub endpoint: Rc<RefCell<Option<Endpoint>>>,
    held: Rc<RefCell<Vec<AmMessage>>>,
    started: Vec<Started>,
}

impl<'a> User<'a> {
    pub fn new(host: &'a Host) -> Self {
        let (worker, endpoint, held) = (crate::worker(&host.context), Rc::default(), Rc::default());
        let user = Self { host, worker, endpoint, held, started: Vec::new() };
        let (endpoint, held) = (user.endpoint.clone(), user.held.clone());
        user.worker.set_min_multi_recv(64);
        user.worker.set_am_handler(0, move |message| {
            endpoint.borrow_mut().get_or_insert_with(|| message.reply_endpoint());
            held.borrow_mut().push(message);
        });
        user
    }

    fn keep<R: 'static>(&mut self, request: R, cancel: fn(&R), check: fn(R)) {
        let mut request = Some(request);
        self.started.push(Box::new(move |cancels| match cancels {
            true => request.iter().for_each(cancel),
            false => request.take().into_iter().for_each(check),
        }));
    }

    fn receive(&mut self, request: RecvRequest<Guarded>) {
        self.keep(
            request,
            |request| _ = request.cancel(),
            |request| {
                assert!(request.is_complete());
                check_guards(&request.wait().1.into_inner());
            },
        );
    }

    fn read(&mut self, request: ReadRequest<Guarded>) {
        self.keep(
            request,
            |request| _ = request.cancel(),
            |request| {
                assert!(request.is_complete());
                check_guards(&request.wait().1.into_inner());
            },
        );
    }

    fn send<B: ucp::SendBuffer>(&mut self, request: ucp::SendRequest<B>) {
        self.keep(request, |request| request.cancel(), |request| assert!(request.is_complete()));
    }

    fn other<T: 'static>(&mut self, request: ucp::Request<T>) {
        self.keep(request, |_| {}, |request| assert!(request.is_complete()));
    }

    /// Starts an operation. `choice` picks its length, and its tag or key.
    pub fn act(&mut self, act: u8, choice: u8) {
        let (len, tag) =
            (LENGTHS[usize::from(choice & 15) % LENGTHS.len()], u64::from(choice >> 6));
        let (key, endpoint) = (&RemoteKey::chosen(tag), self.endpoint.borrow().clone());
        match (act % ACTS, endpoint) {
            (0, _) => self.receive(self.worker.tag_recv(tag, 1, guarded(len))),
            (1, _) => self.keep(
                self.worker.tag_recv_multi(tag, 1, guarded(2 * len)),
                |request| _ = request.cancel(),
                |request| check_guards(&request.wait().buffer.into_inner()),
            ),
            (2, _) => {
                if let Some(message) = self.worker.tag_claim(0, 0).filter(|_| len > 0) {
                    self.receive(message.recv(guarded(len)));
                }
            }
            (3, _) => {
                let message = self.held.borrow_mut().pop();
                if let Some(message) = message.filter(|_| len > 0) {
                    self.read(message.recv(guarded(len)));
                }
            }
            (4, _) => self.started.iter_mut().rev().take(1).for_each(|started| started(true)),
            (5, _) => self.other(self.worker.flush()),
            (6, Some(to)) => self.send(to.tag_send(tag, vec![0; len])),
            (7, Some(to)) => self.send(to.tag_send_sync(tag, vec![0; len])),
            (8, Some(to)) => {
                self.send(to.tag_send(tag, self.host.mappings[0].range(0..len).unwrap()))
            }
            (9, Some(to)) => self.send(to.am_send(tag as u16, b"header", vec![0; len])),
            (10, Some(to)) => self.send(to.stream_send(vec![0; len])),
            (11, Some(to)) => self.read(to.stream_recv(guarded(len))),
            (12, Some(to)) => self.read(to.stream_recv_exact(guarded(len))),
            (13, Some(to)) => self.send(to.put(key, 8, vec![0; len])),
            (14, Some(to)) => self.read(to.get(key, 8, len, guarded(len))),
            (15, Some(to)) => self.other(to.atomic(key, 8, Atomic::Add(1u32))),
            (16, Some(to)) => self.other(to.atomic_fetch(key, 8, Atomic::Swap(1u64))),
            (17, Some(to)) => to.fence(),
            (18, Some(to)) => self.other(to.close()),
            (19, Some(to)) if len == 0 => to.abort(),
            (19, Some(to)) => drop(to.describe()),
            _ => {}
        }
    }

    /// Drops the worker, and checks its requests and the mappings.
    pub fn finish(self) {
        crate::settle(&self.worker);
        drop((self.held.take(), self.endpoint.take(), self.worker));
        self.started.into_iter().for_each(|mut started| started(false));
        self.host.check();
    }
}
