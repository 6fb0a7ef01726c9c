//! Reading the answer of a server that closed the connection before it had the whole request.
//!
//! Ironic and most proxies refuse a large body that way, with a 413. ureq stops at the failed
//! write, which would turn a plain refusal into "the server may have acted".

use std::io::ErrorKind::{BrokenPipe, ConnectionReset};

use ureq::Error;
use ureq::unversioned::transport::{Buffers, ConnectionDetails, Connector, NextTimeout, Transport};

/// Goes beneath TLS, which reads nothing while it has bytes left to write.
#[derive(Debug)]
pub struct KeepEarlyAnswer;

/// Discards what is written once the server has closed. If the server left no answer, the read that
/// follows fails.
#[derive(Debug)]
pub struct Connection<T> {
    inner: T,
    is_closed: bool,
}

impl<T: Transport> Connector<T> for KeepEarlyAnswer {
    type Out = Connection<T>;

    fn connect(&self, _: &ConnectionDetails, inner: Option<T>) -> Result<Option<Self::Out>, Error> {
        Ok(inner.map(|inner| Connection { inner, is_closed: false }))
    }
}

impl<T: Transport> Transport for Connection<T> {
    fn buffers(&mut self) -> &mut dyn Buffers {
        self.inner.buffers()
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), Error> {
        if self.is_closed {
            return Ok(());
        }
        match self.inner.transmit_output(amount, timeout) {
            Err(Error::Io(error)) if matches!(error.kind(), BrokenPipe | ConnectionReset) => {
                self.is_closed = true;
                Ok(())
            }
            result => result,
        }
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, Error> {
        self.inner.await_input(timeout)
    }

    fn is_open(&mut self) -> bool {
        !self.is_closed && self.inner.is_open()
    }

    fn is_tls(&self) -> bool {
        self.inner.is_tls()
    }
}
