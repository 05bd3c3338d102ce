//! The far end of a TCP connection, as a plain socket.

use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use ucs::codec::Field;
use uct::internals::tcp::{ADDRESS, Address, FrameHeader, Hello, MAGIC, VERSION};

/// What the far end calls itself.
pub const TOKEN: u128 = 7;

pub struct Socket(TcpStream);

impl Socket {
    pub fn new(stream: TcpStream) -> Self {
        // A reset leaves no port in TIME_WAIT.
        rustix::net::sockopt::set_socket_linger(&stream, Some(Duration::ZERO)).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_nonblocking(true).unwrap();
        Self(stream)
    }

    pub fn dial(address: SocketAddr) -> Self {
        Self::new(TcpStream::connect(address).unwrap())
    }

    /// Connects to the tcp interface whose address is somewhere in `packed`, and says hello.
    pub fn greet(packed: &[u8]) -> Self {
        let (address, hello) = hello_to(packed);
        let mut socket = Self::dial(address);
        socket.write(&hello);
        socket
    }

    /// What a closed or full connection does not take is lost.
    pub fn write(&mut self, bytes: &[u8]) {
        _ = self.0.write(bytes);
    }
}

/// The port of the tcp interface whose address is somewhere in `packed`, and a hello that it takes.
pub fn hello_to(packed: &[u8]) -> (SocketAddr, Vec<u8>) {
    let address: Address = ADDRESS.unpack(&packed[crate::find(packed, b"UAt")]).unwrap();
    let mut hello = Vec::new();
    Hello { magic: MAGIC, version: VERSION, shared: 1, from: TOKEN, to: address.token }
        .append_to(&mut hello);
    (address.socket(), hello)
}

pub fn frame(kind: u8, id: u8, header_len: usize, body: &[u8]) -> Vec<u8> {
    let header = FrameHeader { len: body.len() as u32, kind, id, header_len: header_len as u16 };
    [&header.to_bytes(), body].concat()
}
