//! The connections to a pool's coordinators. Calls go to one of them until it fails, and then to the next.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use skein_proto::transport::{Connection, Keepalive, Link};
use tonic::{Code, Status};

#[derive(Debug)]
pub(crate) struct Coordinators {
    connections: Vec<Connection>,
    current: AtomicUsize,
}

impl Coordinators {
    /// `addresses` are separated by commas. One of them must answer now.
    pub(crate) async fn connect(addresses: &str, link: &Link) -> Result<Self, Status> {
        let list: Vec<_> = addresses.split(',').map(str::trim).collect();
        // With another to turn to, a silent one is given up sooner.
        let keepalive = if list.len() > 1 { Keepalive::BRISK } else { Keepalive::PATIENT };
        let mut connections =
            list.iter().map(|address| link.connect_lazy(address, keepalive)).collect::<Result<Vec<_>, _>>()?;
        let mut cause = String::new();
        for (index, address) in list.iter().enumerate() {
            match link.connect(address, keepalive).await {
                Ok(connection) => {
                    connections[index] = connection;
                    return Ok(Self { connections, current: AtomicUsize::new(index) });
                }
                Err(status) if status.code() == Code::Unavailable => status.message().clone_into(&mut cause),
                Err(status) => return Err(status),
            }
        }
        Err(Status::unavailable(format!("cannot reach a coordinator at {addresses}: {cause}")))
    }

    pub(crate) fn len(&self) -> usize {
        self.connections.len()
    }

    pub(crate) fn current(&self) -> (usize, Connection) {
        let index = self.current.load(Relaxed);
        (index, self.connections[index].clone())
    }

    /// Of many calls that fail together, only the first moves on.
    pub(crate) fn leave(&self, failed: usize) {
        let _ = self.current.compare_exchange(failed, (failed + 1) % self.len(), Relaxed, Relaxed);
    }
}
