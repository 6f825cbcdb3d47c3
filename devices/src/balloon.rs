//! virtio-balloon, for free page reporting alone (virtio 1.2, section 5.5.6.7).
//!
//! The guest reports the pages that it has freed, and the device returns them to the host.

use virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;

use crate::{Context, Description, Device, Fault};

const VIRTIO_BALLOON_F_PAGE_REPORTING: u32 = 5;

/// Queues 0 and 1 are the inflate and deflate queues, which stay idle since the device asks for no pages.
const REPORTING_QUEUE: usize = 2;

/// The balloon device.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Balloon;

impl Device for Balloon {
    fn describe(&self) -> Description {
        Description::new("balloon", VIRTIO_ID_BALLOON).queues(3).feature(VIRTIO_BALLOON_F_PAGE_REPORTING)
    }

    fn serve(&mut self, context: &mut Context<'_>) -> Result<(), Fault> {
        while let Some(mut request) = context.take(REPORTING_QUEUE)? {
            request.reply.release();
            context.complete(request)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mock::{Descriptor, MockDriver};

    #[test]
    fn only_the_whole_pages_of_a_report_are_released() {
        let (mut driver, page) = (MockDriver::new(Balloon), 4096);
        driver.write_memory(8 << 20, &vec![7; 3 * page]);
        let report = Descriptor { address: (8 << 20) + 1, len: 3 * 4096 - 2, flags: 2, next: 0 };
        driver.write_descriptors(REPORTING_QUEUE, 0, &[report]);
        driver.publish(REPORTING_QUEUE, 0);
        driver.run().unwrap();
        assert_eq!(driver.read_memory(8 << 20, 3 * page), [7, 0, 7].map(|byte| vec![byte; page]).concat());
    }
}
