//! The keys `network`, `mediation` and `secrets`.

use super::yaml::{Node, Section};
use crate::config::{Egress, Networking, Secret, egress_rule, forward, listener, name_server};
use crate::{Error, Result};

pub fn read(top: &mut Section<'_>) -> Result<Networking> {
    let mut networking = top.read("network", network)?.unwrap_or_default();
    (networking.mediation, networking.mediation_optional) =
        top.read("mediation", mediation)?.unwrap_or_default();
    networking.secrets.declared = top.read_all("secrets", secret)?;
    Ok(networking)
}

/// A field's text, once `check` has passed it.
fn valid<T>(field: Node<'_>, check: fn(&str, &str) -> Result<T>) -> Result<String> {
    field.with(check).and_then(|_| field.text())
}

fn network(field: Node<'_>) -> Result<Networking> {
    let (mut networking, mode) =
        (Networking::default(), |field: Node<'_>| field.with(|_, text| text.parse()));
    if !field.is_map() {
        return mode(field).map(|mode| networking.network = Some(mode)).map(|()| networking);
    }
    let mut section = field.section()?;
    networking.network = section.read("mode", mode)?;
    networking.dns = section.read_all("dns", |field| valid(field, name_server))?;
    networking.publish = section.read_all("forwards", published)?;
    let [allow, deny] = ["allow", "deny"].map(|key| section.read_all(key, |field| valid(field, egress_rule)));
    let rules = Egress::default()
        .lock_allowlist(section.read("lockAllowlist", |field| field.flag())?.unwrap_or(false));
    networking.egress = deny?.into_iter().fold(allow?.into_iter().fold(rules, Egress::allow), Egress::deny);
    let whole = section.finish()?;
    networking.checked().map(|_| networking).map_err(|error| whole.blame(error))
}

fn published(field: Node<'_>) -> Result<String> {
    if !field.is_map() {
        return valid(field, forward);
    }
    let ([protocol, host, host_port, guest_port], entry) =
        field.section()?.exactly(["protocol", "host", "hostPort", "guestPort"])?;
    let or = |field: Option<Node<'_>>, default: &str| field.map_or(Ok(default.into()), |field| field.text());
    let (host_port, guest_port) =
        (entry.needs("hostPort", host_port)?.text()?, entry.needs("guestPort", guest_port)?.text()?);
    let text = format!(
        "[{}]:{host_port}:{guest_port}/{}",
        or(host, "localhost")?.trim_matches(['[', ']']),
        or(protocol, "tcp")?
    );
    forward("the port", &text).map(|_| text).map_err(|error| entry.blame(error))
}

fn mediation(field: Node<'_>) -> Result<(Option<String>, bool)> {
    if !field.is_map() {
        let checked = field.with(|name, text| listener(name, text, &field.beside("")))?;
        return Ok((Some(format!("{}={}", checked.port, checked.target)), false));
    }
    let ([enabled, required, fail_closed, port, target], whole) =
        field.section()?.exactly(["enabled", "required", "failClosed", "port", "target"])?;
    let [enabled, required, fail_closed] =
        [enabled, required, fail_closed].map(|field| field.map(|field| field.flag()).transpose());
    let (required, fail_closed) = (required?, fail_closed?);
    if enabled? == Some(false) {
        return Ok((None, false));
    }
    if required.zip(fail_closed).is_some_and(|(required, fail_closed)| required != fail_closed) {
        return Err(whole.blame(Error::invalid(
            "a required mediator fails closed, and an optional one does not",
            "Remove failClosed.",
        )));
    }
    let text = format!("{}={}", whole.needs("port", port)?.text()?, whole.needs("target", target)?.text()?);
    let checked = listener("the mediator", &text, &whole.beside("")).map_err(|error| whole.blame(error))?;
    Ok((Some(format!("{}={}", checked.port, checked.target)), required.or(fail_closed) == Some(false)))
}

fn secret(field: Node<'_>) -> Result<Secret> {
    let ([name, from, hosts, deliver, prefix], entry) =
        field.section()?.exactly(["name", "from", "hosts", "deliver", "prefix"])?;
    let mut secret = Secret::new(entry.needs("name", name)?.text()?, entry.needs("from", from)?.text()?);
    secret.folder = entry.beside("");
    let hosts: Vec<_> = hosts.into_iter().flat_map(Node::list).collect();
    let (has_hosts, is_delivered) = (!hosts.is_empty(), deliver.map_or(Ok(false), |field| field.flag())?);
    for host in hosts {
        secret = secret.host(host.text()?);
    }
    secret = secret.deliver(is_delivered).prefix(prefix.map_or(Ok(String::new()), |field| field.text())?);
    // A flag may yet say what it is for.
    let is_unused = !has_hosts && !is_delivered;
    secret
        .clone()
        .deliver(is_delivered || is_unused)
        .checked()
        .map(|_| secret)
        .map_err(|error| entry.blame(error))
}
