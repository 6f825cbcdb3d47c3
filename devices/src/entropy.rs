//! virtio-rng: random bytes from the host (virtio 1.2, section 5.4).

use std::io::{self, Write};

use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;

use crate::{Context, Description, Device, Fault};

const REQUEST_QUEUE: usize = 0;

/// The most that one request receives. The specification lets a device fill less than was offered.
const MAX_BYTES: usize = 4096;

/// The entropy device.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Entropy;

impl Device for Entropy {
    fn describe(&self) -> Description {
        Description::new("entropy", VIRTIO_ID_RNG).queues(1)
    }

    fn serve(&mut self, context: &mut Context<'_>) -> Result<(), Fault> {
        while let Some(mut request) = context.take(REQUEST_QUEUE)? {
            let mut random = vec![0; request.reply.remaining().min(MAX_BYTES)];
            getrandom::fill(&mut random).map_err(io::Error::from)?;
            request.reply.write_all(&random)?;
            context.complete(request)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mock::MockDriver;

    #[test]
    fn each_request_gets_fresh_bytes() {
        let mut driver = MockDriver::new(Entropy);
        let first = driver.request(REQUEST_QUEUE, &[], 64);
        assert_eq!(first.len(), 64);
        assert_ne!(first, driver.request(REQUEST_QUEUE, &[], 64));
    }

    #[test]
    fn a_huge_request_is_filled_in_part() {
        assert_eq!(MockDriver::new(Entropy).request(REQUEST_QUEUE, &[], 1 << 20).len(), MAX_BYTES);
    }
}
