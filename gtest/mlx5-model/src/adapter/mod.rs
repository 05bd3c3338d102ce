//! The adapter: its objects, and the requests that make and release them.

mod capabilities;
mod commands;
mod completions;
mod dma;
mod doorbells;
mod engine;
mod entries;
mod events;
mod key_commands;
mod keys;
mod log;
mod mailbox;
mod queue_commands;
mod queue_pairs;
mod receives;
mod server;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::os::fd::OwnedFd;

pub(crate) use self::queue_commands::EVENT_QUEUE;
pub use self::server::Server;
use self::{dma::Extent, log::Line};
use crate::protocol::{self, Id, Kind, Pages, Reply, Request, access};
use crate::settings::Settings;

/// Why a request was not carried out.
#[derive(Clone, Copy)]
enum Refusal {
    /// With this errno, before the firmware saw it.
    Kernel(i32, &'static str),
    Firmware(Status, &'static str),
}

/// A command's status.
#[derive(Clone, Copy)]
enum Status {
    BadOpcode = 2,
    BadParameter = 3,
    BadResource = 5,
    Busy = 6,
    BadQpState = 0x10,
    BadInputLength = 0x50,
    BadOutputLength = 0x51,
}

type Outcome<T = Reply> = Result<T, Refusal>;

fn kernel_requires(condition: bool, otherwise: &'static str) -> Outcome<()> {
    if condition { Ok(()) } else { Err(Refusal::Kernel(libc::EINVAL, otherwise)) }
}

fn firmware_requires(condition: bool, otherwise: &'static str) -> Outcome<()> {
    if condition { Ok(()) } else { Err(Refusal::Firmware(Status::BadParameter, otherwise)) }
}

fn made(id: Id) -> Reply {
    Reply { id, ..Reply::default() }
}

/// An open device.
struct Context {
    pid: i32,
    settings: Settings,
    devx: bool,
    log: Option<File>,
    asynchronous_events: Option<Id>,
    held: bool,
    datagrams_sent: u64,
}

/// What every object has.
struct Object {
    context: Id,
    kind: Kind,
    /// The objects that must outlive this one.
    uses: Vec<Id>,
    users: usize,
    /// The client's pointer to it, if verbs events name it.
    cookie: Option<u64>,
    events_taken: u64,
}

#[derive(Default)]
struct Adapter {
    last_id: Id,
    contexts: HashMap<Id, Context>,
    objects: HashMap<Id, Object>,
    umems: HashMap<Id, (Extent, u32)>,
    uar_pages: HashMap<Id, u64>,
    keys: keys::Keys,
    channels: HashMap<Id, events::Channel>,
    subscriptions: HashMap<Id, Vec<events::Subscription>>,
    cqs: HashMap<Id, completions::CompletionQueue>,
    receive_queues: HashMap<Id, receives::ReceiveQueue>,
    qps: HashMap<Id, queue_pairs::QueuePair>,
    /// The queue pairs with work that has not completed.
    busy: BTreeSet<Id>,
    /// By context, the doorbell record of each DevX queue, and what it last held.
    watched: BTreeMap<Id, BTreeMap<Id, doorbells::Record>>,
    said_unpinned: bool,
}

impl Adapter {
    /// Numbers have 24 bits, and come round again as late as possible.
    fn next_id(&mut self) -> Id {
        loop {
            self.last_id = (self.last_id % 0xff_fffe).max(0xff) + 1;
            let id = self.last_id;
            if !self.objects.contains_key(&id) && !self.contexts.contains_key(&id) {
                return id;
            }
        }
    }

    fn connect(&mut self, pid: i32, settings: Settings, devx: bool) -> Outcome<Id> {
        let log = (!settings.log.is_empty())
            .then(|| File::options().create(true).append(true).open(&settings.log))
            .transpose()
            .map_err(|error| {
                eprintln!("mlx5 model: cannot open the log {}: {error}", settings.log);
                Refusal::Kernel(libc::EINVAL, "no log")
            })?;
        let id = self.next_id();
        let line = Line::new("OPEN_DEVICE").field("devx", devx).field("vhca", settings.vhca);
        let context = Context {
            pid,
            settings,
            devx,
            log,
            asynchronous_events: None,
            held: false,
            datagrams_sent: 0,
        };
        self.contexts.insert(id, context);
        self.log(id, || line);
        Ok(id)
    }

    /// Releases what the context still has, as the kernel does when its descriptor closes.
    fn disconnect(&mut self, context: Id, name: &'static str) {
        let own = self.contexts[&context].asynchronous_events;
        let left: Vec<Id> =
            self.objects.iter().filter(|(_, it)| it.context == context).map(|it| *it.0).collect();
        let leaked = left.iter().filter(|&&id| Some(id) != own).count();
        self.log(context, || Line::new(name).field("leaked", leaked as u64));
        for id in left {
            self.remove(id);
        }
        self.contexts.remove(&context);
    }

    fn add(&mut self, context: Id, kind: Kind, uses: Vec<Id>) -> Id {
        let id = self.next_id();
        self.objects.insert(
            id,
            Object { context, kind, uses: Vec::new(), users: 0, cookie: None, events_taken: 0 },
        );
        self.set_uses(id, uses);
        id
    }

    fn object(&mut self, id: Id) -> &mut Object {
        self.objects.get_mut(&id).expect("a live object")
    }

    fn set_uses(&mut self, id: Id, uses: Vec<Id>) {
        for &used in &uses {
            self.object(used).users += 1;
        }
        for used in std::mem::replace(&mut self.object(id).uses, uses) {
            // A closing context releases its objects in any order.
            if let Some(used) = self.objects.get_mut(&used) {
                used.users -= 1;
            }
        }
    }

    /// Checks that `number` names an object of this context and kind.
    fn find(&self, context: Id, kind: Kind, number: impl Into<u64>) -> Outcome<Id> {
        let id = number.into() as Id;
        match self.objects.get(&id) {
            Some(object) if object.context == context && object.kind == kind => Ok(id),
            _ => Err(Refusal::Firmware(
                Status::BadResource,
                match kind {
                    Kind::Pd => "no such protection domain",
                    Kind::Umem => "no such umem",
                    Kind::Uar => "no such UAR",
                    Kind::Cq => "no such completion queue",
                    Kind::Qp => "no such queue pair",
                    Kind::Srq | Kind::Rmp => "no such receive queue",
                    _ => "no such object",
                },
            )),
        }
    }

    fn destroy(&mut self, context: Id, id: Id, line: &mut Line) -> Outcome {
        let object = self.objects.get(&id).filter(|object| object.context == context);
        let object = object.ok_or(Refusal::Kernel(libc::ENOENT, "no such object"))?;
        *line = Line::new(object.kind.names().1);
        match self.keys.get(id) {
            Some(key) => line.add("mkey", key.value()),
            None => line.add("id", id),
        };
        if object.users > 0 {
            return Err(Refusal::Firmware(Status::Busy, "in use"));
        }
        let value = object.events_taken;
        self.remove(id);
        Ok(Reply { value, ..Reply::default() })
    }

    fn remove(&mut self, id: Id) {
        self.set_uses(id, Vec::new());
        self.forget_events(id);
        let context = self.objects.remove(&id).expect("a live object").context;
        self.umems.remove(&id);
        self.uar_pages.remove(&id);
        self.keys.remove(id);
        self.channels.remove(&id);
        self.cqs.remove(&id);
        self.receive_queues.remove(&id);
        self.qps.remove(&id);
        self.busy.remove(&id);
        self.unwatch(context, id);
    }

    fn check_pages(&mut self, context: Id, pages: Pages, line: &mut Line) -> Outcome<Extent> {
        line.add("addr", pages.address).add("len", pages.length).add("access", pages.access);
        line.add("pinned", pages.pinned);
        kernel_requires(pages.length > 0, "no bytes")?;
        kernel_requires(pages.address.checked_add(pages.length).is_some(), "the range wraps")?;
        kernel_requires(pages.access & !0x3ff0_00ff == 0, "unknown access flags")?;
        kernel_requires(
            pages.access & (access::REMOTE_WRITE | access::ATOMIC) == 0
                || pages.access & access::LOCAL_WRITE != 0,
            "remote write and atomic rights need local write",
        )?;
        let context = &self.contexts[&context];
        if pages.access & access::ON_DEMAND != 0 {
            if !context.settings.odp {
                return Err(Refusal::Kernel(libc::EOPNOTSUPP, "no on-demand paging"));
            }
        } else if !pages.pinned
            && pages.access & access::LOCAL_WRITE != 0
            && !std::mem::replace(&mut self.said_unpinned, true)
        {
            eprintln!(
                "mlx5 model: some pages could not be pinned (see ulimit -l), so were only touched"
            );
        }
        Ok(Extent { pid: context.pid, address: pages.address, length: pages.length })
    }

    /// Answers any request of an open context.
    fn serve(&mut self, context: Id, request: Request, descriptor: Option<OwnedFd>) -> Reply {
        // Hardware would have seen a doorbell long before the call that follows it.
        if self.watch_context(context) {
            self.run();
        }
        let mut line = Line::default();
        let output_length = match request {
            Request::Command { output_length, .. } => Some(output_length as usize),
            _ => None,
        };
        let outcome = self.dispatch(context, request, descriptor, &mut line);
        if let Err(Refusal::Kernel(_, reason) | Refusal::Firmware(_, reason)) = outcome {
            line.text("refused", reason);
        }
        self.log(context, || line);
        self.run();
        match (outcome, output_length) {
            (Ok(reply), _) => reply,
            (Err(Refusal::Firmware(status, reason)), Some(length)) => {
                commands::refusal(status, reason, length)
            }
            (Err(Refusal::Firmware(Status::Busy, _)), _) => failed(libc::EBUSY),
            (Err(Refusal::Firmware(..)), _) => failed(libc::EINVAL),
            (Err(Refusal::Kernel(errno, _)), _) => failed(errno),
        }
    }

    fn dispatch(
        &mut self,
        context: Id,
        request: Request,
        descriptor: Option<OwnedFd>,
        line: &mut Line,
    ) -> Outcome {
        let mut named = |name| *line = Line::new(name);
        let id = match request {
            Request::AllocPd => {
                named("ALLOC_PD");
                self.add(context, Kind::Pd, Vec::new())
            }
            Request::AllocUar { page } => {
                named("ALLOC_UAR");
                self.require_devx(context)?;
                let id = self.add(context, Kind::Uar, Vec::new());
                self.uar_pages.insert(id, page);
                id
            }
            Request::CreateAh { pd, path } => {
                named("CREATE_AH");
                kernel_requires(path.is_valid(self.contexts[&context].settings.roce), "bad path")?;
                self.add(context, Kind::Ah, vec![self.find(context, Kind::Pd, pd)?])
            }
            Request::RegisterUmem { pages } => {
                named("REG_UMEM");
                self.require_devx(context)?;
                let extent = self.check_pages(context, pages, line)?;
                let id = self.add(context, Kind::Umem, Vec::new());
                self.umems.insert(id, (extent, pages.access));
                id
            }
            Request::CreateChannel { purpose } => {
                named("CREATE_CHANNEL");
                self.create_channel(context, purpose, descriptor)?
            }
            Request::CreateCq { ring, log_size, record, channel, cookie } => {
                named("CREATE_CQ");
                line.add("log_cq_size", log_size);
                self.create_verbs_cq(context, ring, log_size, record, channel, cookie)?
            }
            Request::CreateSrq { pd, capacity } => {
                named("CREATE_SRQ");
                line.add("max_wr", capacity);
                let id = self.add(context, Kind::Srq, vec![self.find(context, Kind::Pd, pd)?]);
                self.receive_queues.insert(id, receives::ReceiveQueue::posted(pd, capacity));
                id
            }
            Request::CreateQp { shape, cookie } => {
                named("CREATE_QP");
                line.text("type", if shape.datagram { "UD" } else { "RC" });
                self.create_verbs_qp(context, shape, cookie)?
            }
            other => return self.operate(context, other, line),
        };
        line.add("id", id);
        Ok(made(id))
    }

    /// The requests whose reply is not just a new object's number.
    fn operate(&mut self, context: Id, request: Request, line: &mut Line) -> Outcome {
        match request {
            Request::RegisterRegion { pd, iova, pages } => {
                return self.register_region(context, pd, iova, pages, line);
            }
            Request::CreateUmrKey { pd } => return self.create_umr_key(context, pd, line),
            Request::NextEvent { channel } => return self.next_event(context, channel),
            Request::QueryQp { qp } => {
                let data =
                    protocol::encode(&self.qps[&self.find(context, Kind::Qp, qp)?].attributes);
                return Ok(Reply { data, ..Reply::default() });
            }
            Request::PostReceives { queue, receives } => {
                return self.post_receives(queue, receives);
            }
            Request::Command { route, input, output_length } => {
                return self.command(context, route, &input, output_length as usize, line);
            }
            Request::Destroy { object } => return self.destroy(context, object, line),
            Request::Subscribe { channel, object, events, cookie } => {
                *line = Line::new("SUBSCRIBE").field("id", object);
                self.subscribe(context, channel, object, &events, cookie)?;
            }
            Request::ArmCq { cq, solicited } => {
                self.arm(self.find(context, Kind::Cq, cq)?, solicited)
            }
            Request::ModifyQp { qp, mask, attributes } => {
                self.modify_verbs_qp(self.find(context, Kind::Qp, qp)?, mask, attributes, line)?;
            }
            Request::PostSend { qp, work } => {
                self.post_send(self.find(context, Kind::Qp, qp)?, work)?
            }
            Request::Hold { held } => {
                self.log_registers(context);
                self.contexts.get_mut(&context).expect("an open context").held = held;
            }
            Request::Break => self.break_connections(context),
            _ => return Err(Refusal::Kernel(libc::EINVAL, "the device is open already")),
        }
        Ok(Reply::default())
    }

    fn require_devx(&self, context: Id) -> Outcome<()> {
        kernel_requires(self.contexts[&context].devx, "the context was opened without DevX")
    }

    fn context_of(&self, object: Id) -> &Context {
        &self.contexts[&self.objects[&object].context]
    }
}

fn failed(errno: i32) -> Reply {
    Reply { errno, ..Reply::default() }
}
