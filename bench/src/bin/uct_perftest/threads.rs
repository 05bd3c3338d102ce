//! `-T`: the same test on several threads, each paired with one of the peer's.
//!
//! Each thread has a control connection of its own, to a relay that owns the one to the peer. The
//! relay keeps what threads swap in their order, and makes each barrier one for all threads.

use std::collections::VecDeque;
use std::sync::OnceLock;
use std::thread::ScopedJoinHandle;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use ucs::{Error, OsContext, Result, Status};

use crate::control::{Control, Note, not_a_peer};
use crate::meter::{Figures, Meter};
use crate::peer::Peer;
use crate::run::Run;

/// The relay's side of a thread.
struct Member {
    control: Control,
    /// What it has given to swap, until the threads before it have given theirs.
    bytes: VecDeque<Vec<u8>>,
    is_waiting: bool,
    has_ended: bool,
}

struct Relay<'a> {
    members: Vec<Member>,
    remote: Option<&'a mut Control>,
    /// How many swapped notes have gone to the peer, and to threads.
    sent: usize,
    delivered: usize,
    we_are_ready: bool,
    peer_is_ready: bool,
}

impl Relay<'_> {
    /// Without a peer, threads answer themselves.
    fn tell_peer(&mut self, note: Note) -> Result<()> {
        match &mut self.remote {
            Some(remote) => remote.send(&note),
            None => self.hear_peer(note),
        }
    }

    fn hear_peer(&mut self, note: Note) -> Result<()> {
        match note {
            Note::Bytes(_) => {
                let index = self.delivered % self.members.len();
                self.delivered += 1;
                self.members[index].control.send(&note)
            }
            // A thread at work reads its connection too seldom to be told.
            Note::Alive => {
                let mut waiting = self.members.iter_mut().filter(|member| member.is_waiting);
                waiting.try_for_each(|member| member.control.send(&note))
            }
            Note::Ready if !self.peer_is_ready => {
                self.peer_is_ready = true;
                self.release()
            }
            // The peer has finished, and this is about the next test.
            Note::Run { .. } | Note::Quit if !self.we_are_ready && !self.peer_is_ready => {
                if let Some(remote) = self.remote.take() {
                    remote.put_back(note);
                }
                Ok(())
            }
            _ => Err(not_a_peer("it is out of step")),
        }
    }

    fn hear_member(&mut self, index: usize, note: Note) -> Result<()> {
        match note {
            Note::Bytes(bytes) => {
                self.members[index].bytes.push_back(bytes);
                let count = self.members.len();
                while let Some(bytes) = self.members[self.sent % count].bytes.pop_front() {
                    self.sent += 1;
                    self.tell_peer(Note::Bytes(bytes))?;
                }
            }
            Note::Ready => {
                self.members[index].is_waiting = true;
                if self.members.iter().all(|member| member.is_waiting) {
                    self.we_are_ready = true;
                    self.tell_peer(Note::Ready)?;
                    self.release()?;
                }
            }
            Note::Quit => self.members[index].has_ended = true,
            note => self.tell_peer(note)?,
        }
        Ok(())
    }

    /// Lets the threads through the barrier, if all on both sides are at it.
    fn release(&mut self) -> Result<()> {
        if self.we_are_ready && self.peer_is_ready {
            (self.we_are_ready, self.peer_is_ready) = (false, false);
            for member in &mut self.members {
                member.is_waiting = false;
                member.control.send(&Note::Ready)?;
            }
        }
        Ok(())
    }

    /// Returns when all threads have ended or something has failed. Dropping it then ends the others.
    fn run(&mut self) -> Result<()> {
        loop {
            for index in 0..self.members.len() {
                while !self.members[index].has_ended
                    && let Some(note) = self.members[index].control.try_receive()?
                {
                    self.hear_member(index, note)?;
                }
            }
            if self.members.iter().all(|member| member.has_ended) {
                return Ok(());
            }
            while let Some(remote) = &mut self.remote
                && let Some(note) = remote.try_receive()?
            {
                self.hear_peer(note)?;
            }
            // Each thread's waits have a deadline, and it says when it has ended.
            let running = self.members.iter().filter(|member| !member.has_ended);
            let controls = running.map(|member| &member.control).chain(self.remote.as_deref());
            let mut fds: Vec<_> = controls.map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
            match poll(&mut fds, None) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(errno) => return Err(Error::os("waiting for the threads", errno)),
            }
        }
    }
}

fn join<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Runs `test` on each thread, of which this is the first, and combines the figures.
pub(crate) fn run(
    run: &mut Run<'_>,
    test: &(dyn Fn(&mut Run<'_>) -> Result<Figures> + Sync),
) -> Result<Figures> {
    let (params, rank, role) = (run.params, run.rank, run.peer.role);
    let (mut members, mut controls) = (Vec::new(), Vec::new());
    for _ in 0..params.ucp.threads {
        let (control, theirs) = Control::pair()?;
        let bytes = VecDeque::new();
        members.push(Member { control, bytes, is_waiting: false, has_ended: false });
        controls.push(theirs);
    }
    let remote = run.peer.control.as_deref_mut();
    let mut relay =
        Relay { members, remote, sent: 0, delivered: 0, we_are_ready: false, peer_is_ready: false };

    // One failure brings others, which only say that a connection has ended.
    let (cause, first_failure) = (OnceLock::new(), OnceLock::new());
    let note = |error: &Error| drop(first_failure.set(error.clone()));
    let run_thread = |mut control: Control, on_tick: &mut dyn FnMut(&mut Meter) -> Result<()>| {
        let peer = Peer::new(Some(&mut control), role);
        let figures = test(&mut Run { params, peer, rank, on_tick }).inspect_err(|error| {
            if error.status() != Status::ConnectionReset {
                cause.get_or_init(|| error.clone());
            }
            note(error);
        })?;
        control.send(&Note::Quit).map(|()| figures)
    };
    let figures = std::thread::scope(|scope| {
        let (first, builder) = (controls.remove(0), std::thread::Builder::new);
        let relay = builder().spawn_scoped(scope, move || drop(relay.run().inspect_err(note)));
        let relay = relay.doing("starting a thread")?;
        let mut others = Vec::new();
        for control in controls {
            let thread = builder().spawn_scoped(scope, || run_thread(control, &mut |_| Ok(())));
            others.push(thread.doing("starting a thread").inspect_err(note)?);
        }
        let mut all = vec![run_thread(first, run.on_tick)];
        all.extend(others.into_iter().map(join));
        join(relay);
        all.into_iter().collect::<Result<Vec<_>>>()
    });
    let failure = cause.into_inner().or(first_failure.into_inner());
    failure.map_or(figures, Err).map(|all| Figures::combine(&all))
}
