//! The device models that a program adds to ours.

use std::collections::BTreeMap;
use std::io;

use devices::Device;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use crate::config::AttachedDevice;
use crate::{Error, ErrorKind, Result};

type Create = dyn Fn(&AttachedDevice) -> Result<Box<dyn Device>> + Send;

struct Model {
    check_options: fn(&AttachedDevice) -> Result<()>,
    create: Box<Create>,
}

/// The caller, the supervisor and the machine are one program, so each registers the same models as it starts.
static MODELS: Mutex<BTreeMap<String, Model>> = Mutex::new(BTreeMap::new());

/// Lets `--device NAME[:KEY=VALUE,…]` and [`Spec::device`](crate::Spec::device) attach a device model of this
/// program. Call it in `main`, before [`serve_if_helper`](crate::serve_if_helper).
///
/// The keys and values fill an `Options`, which is a struct that derives `Deserialize`. A key that it lacks is refused.
///
/// `create` runs in the machine process, just before that is confined. It may open what the device needs, by absolute
/// path, but must start no thread. Once the guest runs, the device can only use the descriptors that it has.
pub fn register_device<Options: DeserializeOwned, D: Device + 'static>(
    name: &str,
    create: impl Fn(Options) -> io::Result<D> + Send + 'static,
) {
    let model = Model {
        check_options: |device| parse_options::<Options>(device).map(drop),
        create: Box::new(move |device| match create(parse_options(device)?) {
            Ok(created) => Ok(Box::new(created)),
            Err(error) => Err(Error::io(format_args!("cannot make the device {}", device.model), &error)),
        }),
    };
    MODELS.lock().insert(name.to_lowercase(), model);
}

/// Fails unless this program has the model, and the options are valid for it.
pub fn check_device(device: &AttachedDevice) -> Result<()> {
    with_model(device, |model| (model.check_options)(device))
}

pub fn create_device(device: &AttachedDevice) -> Result<Box<dyn Device>> {
    with_model(device, |model| (model.create)(device))
}

fn with_model<T>(device: &AttachedDevice, work: impl FnOnce(&Model) -> Result<T>) -> Result<T> {
    let models = MODELS.lock();
    let Some(model) = models.get(&device.model) else {
        let names: Vec<_> = models.keys().map(String::as_str).collect();
        let names = if names.is_empty() { "none".into() } else { names.join(", ") };
        return Err(Error::new(
            ErrorKind::Unsupported,
            format!(
                "--device names \"{:.100}\", and this program's device models are: {names}",
                device.model
            ),
            "Use the program that registers that model, as the tutorial on devices shows.",
        ));
    };
    work(model)
}

/// Goes through a query string, since that is a format in which serde reads numbers and booleans from text.
fn parse_options<Options: DeserializeOwned>(device: &AttachedDevice) -> Result<Options> {
    let invalid = |fault: String| {
        let message = format!("--device {} has an option that is not valid: {fault:.300}", device.model);
        Error::invalid(message, "Give the options that the model describes.")
    };
    let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(&device.options).finish();
    let source = serde_urlencoded::Deserializer::new(form_urlencoded::parse(query.as_bytes()));

    let mut unknown = None;
    let mut note_unknown = |key: serde_ignored::Path<'_>| unknown = Some(key.to_string());
    let options =
        serde_path_to_error::deserialize(serde_ignored::Deserializer::new(source, &mut note_unknown));
    match unknown {
        Some(key) => Err(invalid(format!("it has no `{key}`"))),
        None => options.map_err(|error| invalid(error.to_string())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(serde::Deserialize)]
    struct Options {
        rate: u32,
    }

    #[test]
    fn options_are_checked_by_their_type_without_making_a_device() {
        register_device("Dice", |Options { rate }| match rate {
            0 => Err(io::Error::other("no rate")),
            _ => Ok(devices::entropy::Entropy::default()),
        });
        let check = |text: &str| check_device(&text.parse().unwrap());
        check("dice:rate=0").unwrap();
        for (text, fault) in [
            ("dice:rate=fast", "rate: invalid digit"),
            ("dice:rate=1,sides=6", "it has no `sides`"),
            ("dice", "missing field `rate`"),
            ("coin", "device models are: dice"),
        ] {
            let error = check(text).unwrap_err().to_string();
            assert!(error.contains(fault), "{error}");
        }

        let create = |text: &str| create_device(&text.parse().unwrap());
        assert_eq!(create("dice:rate=1").unwrap().describe().queues, 1);
        assert!(create("dice:rate=0").err().unwrap().to_string().contains("no rate"));
    }
}
