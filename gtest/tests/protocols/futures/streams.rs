//! Streams through the traits of tokio and of futures.

use std::future::poll_fn;
use std::io::{ErrorKind, IoSlice};
use std::pin::Pin;

use gtest::{assert_same, payload};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tokio::task::spawn_local;
use tokio::time::timeout;
use ucp::Stream;

use super::{Driven, MOMENT, in_tokio};
use crate::is_slow;

async fn streams(settings: &str) -> (Stream, Stream, Driven) {
    let pair = Driven::new(settings).await;
    (pair.endpoint.clone().into(), pair.back().into(), pair)
}

fn an_echo_ends_each_direction_in_turn(settings: &str) {
    in_tokio(async {
        // The budget makes the writer wait for the reader.
        let settings = format!("{settings} UNEXPECTED_BUDGET=64K UNEXPECTED_HEADERS=64K");
        let (near, far, _pair) = streams(&settings).await;
        let bytes = payload(1, if is_slow() { 700_001 } else { 3_000_001 });
        let echo = spawn_local(async {
            let (mut input, mut output) = tokio::io::split(far);
            tokio::io::copy(&mut input, &mut output).await.unwrap();
            output.shutdown().await.unwrap();
        });
        let (mut input, mut output) = tokio::io::split(near);
        let write = async {
            let (small, large) = bytes.split_at(1000);
            for piece in small.chunks(7).chain([large]) {
                output.write_all(piece).await.unwrap();
            }
            output.shutdown().await.unwrap();
            output.shutdown().await.unwrap();
            assert_eq!(output.write(b"more").await.unwrap_err().kind(), ErrorKind::BrokenPipe);
        };
        let mut echoed = Vec::new();
        let ((), read) = tokio::join!(write, input.read_to_end(&mut echoed));
        read.unwrap();
        assert_same(&echoed, &bytes);
        assert_eq!(input.read(&mut [0]).await.unwrap(), 0);
        echo.await.unwrap();
    });
}

fn a_read_that_timed_out_loses_nothing_and_a_close_is_the_end(settings: &str) {
    in_tokio(async {
        let (mut near, mut far, pair) = streams(settings).await;
        assert_eq!(far.read(&mut []).await.unwrap(), 0);
        assert!(timeout(MOMENT, far.read(&mut [0; 8])).await.is_err());
        let parts = [IoSlice::new(b"one\nt"), IoSlice::new(b"wo")];
        assert_eq!(near.write_vectored(&parts).await.unwrap(), 7);
        drop((near, pair.endpoint));
        let mut lines = far.lines();
        for expected in [Some("one"), Some("two"), None] {
            assert_eq!(lines.next_line().await.unwrap().as_deref(), expected);
        }
    });
}

fn a_stream_that_is_cut_off_never_looks_whole(settings: &str) {
    in_tokio(async {
        let (mut near, mut far, pair) = streams(settings).await;
        far.endpoint().flush().await.unwrap();
        near.write_all(b"the start").await.unwrap();
        near.flush().await.unwrap();
        far.read_exact(&mut [0; 3]).await.unwrap();
        pair.endpoint.clone().abort();
        let mut rest = Vec::new();
        let error = far.read_to_end(&mut rest).await.unwrap_err();
        assert_eq!((error.kind(), &rest[..]), (ErrorKind::ConnectionReset, &b" start"[..]));
        assert!(near.write(b"more").await.is_err() && near.shutdown().await.is_err());
    });
}

fn the_traits_of_futures_serve_too(settings: &str) {
    use futures_io::{AsyncRead, AsyncWrite};
    in_tokio(async {
        let (mut near, mut far, _pair) = streams(settings).await;
        let (mut near, mut far, mut room) = (Pin::new(&mut near), Pin::new(&mut far), [0; 3]);
        assert_eq!(poll_fn(|context| near.as_mut().poll_write(context, b"four")).await.unwrap(), 4);
        poll_fn(|context| near.as_mut().poll_close(context)).await.unwrap();
        for expected in ["fou", "r", ""] {
            let len = poll_fn(|context| far.as_mut().poll_read(context, &mut room)).await.unwrap();
            assert_eq!(&room[..len], expected.as_bytes());
        }
    });
}

between_workers!("" [
    an_echo_ends_each_direction_in_turn,
    a_read_that_timed_out_loses_nothing_and_a_close_is_the_end,
    a_stream_that_is_cut_off_never_looks_whole,
    the_traits_of_futures_serve_too,
]);
