//! A virtio console (virtio 1.2, section 5.3) that says back what it hears, in capitals.

use std::io::{self, Read, Write};

use microagent::devices::{Context, Description, Device, Fault, Saved, json};

const VIRTIO_ID_CONSOLE: u32 = 3;
const TO_GUEST: usize = 0;
const FROM_GUEST: usize = 1;

/// The guest chooses the size of a request, so the device must choose a limit.
const MAX_BYTES: usize = 4096;

/// What `--device shout:answers=N` can set.
#[derive(Default, serde::Deserialize)]
pub struct Options {
    /// How many times it answers, before it falls silent.
    answers: Option<u64>,
}

pub struct Shout {
    answers_left: u64,
}

impl Shout {
    pub fn new(options: Options) -> Self {
        Self { answers_left: options.answers.unwrap_or(u64::MAX) }
    }
}

impl Device for Shout {
    fn describe(&self) -> Description {
        Description::new("shout", VIRTIO_ID_CONSOLE).queues(2)
    }

    fn serve(&mut self, context: &mut Context<'_>) -> Result<(), Fault> {
        while let Some(mut heard) = context.take(FROM_GUEST)? {
            // Linux spins until its words are taken, so with no room for an answer they go unanswered.
            if self.answers_left > 0
                && let Some(mut answer) = context.take(TO_GUEST)?
            {
                self.answers_left -= 1;
                let mut text = vec![0; heard.input.remaining().min(answer.reply.remaining()).min(MAX_BYTES)];
                heard.input.read_exact(&mut text)?;
                answer.reply.write_all(&text.to_ascii_uppercase())?;
                context.trace("shout", || json!({ "bytes": text.len() }));
                context.complete(answer)?;
            }
            context.complete(heard)?;
        }
        Ok(())
    }

    fn save(&self) -> Saved {
        json!(self.answers_left)
    }

    fn restore(&mut self, saved: Saved) -> io::Result<()> {
        self.answers_left = saved.as_u64().ok_or(io::ErrorKind::InvalidData)?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use microagent::devices::mock::MockDriver;

    use super::*;

    #[test]
    fn it_answers_in_capitals_as_far_as_there_is_room() {
        let mut driver = MockDriver::new(Shout::new(Options::default()));
        driver.request(FROM_GUEST, b"unanswered", 0);
        driver.submit(TO_GUEST, &[], 5);
        driver.request(FROM_GUEST, b"hello, world", 0);
        assert_eq!(driver.collect(TO_GUEST).unwrap(), b"HELLO");
    }
}
