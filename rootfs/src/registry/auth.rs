//! Answers a registry's challenge, with a password or a token (Docker's token authentication
//! specification). Nothing here implements `Debug`, so no secret can reach a message.

use std::io::Read;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use base::Progress;
use parking_lot::Mutex;
use reqwest::blocking::{RequestBuilder, Response};
use reqwest::header::WWW_AUTHENTICATE;
use serde::Deserialize;

use super::Access;
use super::credentials::{self, Credential};
use super::response_error::{is_from_a_registry, response_error};
use super::session::Failure;
use super::transport::{IDLE_TIMEOUT, Transport};
use crate::Error;

/// What goes in the `Authorization` header.
#[derive(Clone, PartialEq)]
pub enum Authorization {
    Basic(String, String),
    Bearer(String),
}

impl Authorization {
    pub fn attach(&self, request: RequestBuilder) -> RequestBuilder {
        match self {
            Self::Basic(user, password) => request.basic_auth(user, Some(password)),
            Self::Bearer(token) => request.bearer_auth(token),
        }
    }
}

pub struct Login {
    registry: String,
    repository: String,
    access: Access,
    may_log_in: bool,
    /// The stored credential, looked up at the first challenge. The error says why the lookup failed.
    credential: OnceLock<Result<Option<(Credential, PathBuf)>, String>>,
    /// Whether the token service has refused the credential. Sending it again could lock the account.
    is_stale: AtomicBool,
    authorization: Mutex<Option<Authorization>>,
    /// The last token service that the registry named. When a token has expired, Harbor names none and asks
    /// for a password.
    token_service: Mutex<Option<TokenService>>,
}

/// What a `Bearer` challenge says.
#[derive(Clone)]
struct TokenService {
    realm: String,
    service: Option<String>,
    scope: String,
}

impl TokenService {
    fn named_by(response: &Response) -> Option<Self> {
        let headers =
            response.headers().get_all(WWW_AUTHENTICATE).iter().filter_map(|value| value.to_str().ok());
        let mut challenges = headers.filter_map(|header| http_auth::parse_challenges(header).ok()).flatten();
        let bearer = challenges.find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"))?;
        let [realm, service, scope] = ["realm", "service", "scope"].map(|name| {
            let found = bearer.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name));
            found.map(|(_, value)| value.to_unescaped())
        });
        Some(Self { realm: realm?, service, scope: scope.unwrap_or_default() })
    }
}

#[derive(Deserialize)]
struct TokenResponse {
    token: Option<String>,
    access_token: Option<String>,
}

impl Login {
    pub fn new(registry: &str, repository: &str, access: Access, may_log_in: bool) -> Self {
        Self {
            registry: registry.into(),
            repository: repository.into(),
            access,
            may_log_in,
            credential: OnceLock::new(),
            is_stale: AtomicBool::new(false),
            authorization: Mutex::new(None),
            token_service: Mutex::new(None),
        }
    }

    /// A login for the same repository that uses no stored credential. `reason` is shown if access is denied.
    pub fn anonymous(&self, reason: String) -> Self {
        let fresh = Self::new(&self.registry, &self.repository, self.access, self.may_log_in);
        Self { credential: OnceLock::from(Err(reason)), ..fresh }
    }

    pub fn authorization(&self) -> Option<Authorization> {
        self.authorization.lock().clone()
    }

    /// Replaces the authorization that was `refused`, unless another thread already has.
    pub fn renew(
        &self,
        refused: Option<Authorization>,
        response: &Response,
        transport: &Transport,
        progress: &dyn Progress,
    ) -> Result<(), Failure> {
        let mut authorization = self.authorization.lock();
        if *authorization != refused {
            return Ok(());
        }

        // A broken helper need not stop the pull of a public image, so carry on with no credential.
        let credential = self.credential.get_or_init(|| {
            if self.may_log_in { credentials::find(&self.registry, &self.repository) } else { Ok(None) }
        });
        let stored = match credential {
            Ok(Some(stored)) if !self.is_stale.load(Ordering::Relaxed) => Some(stored),
            _ => None,
        };

        let mut token_service = self.token_service.lock();
        *token_service = TokenService::named_by(response).or(token_service.take());
        *authorization = Some(match (token_service.clone(), stored) {
            (Some(service), _) => Authorization::Bearer(self.token(service, stored, transport, progress)?),
            (None, Some((Credential::Password(user, password), _))) => {
                Authorization::Basic(user.clone(), password.clone())
            }
            (None, _) => return Err(self.denied().into()),
        });
        Ok(())
    }

    /// Fetches a token. If a pull's stored login is refused, it tries again anonymously, since the image may
    /// be public.
    fn token(
        &self,
        service: TokenService,
        stored: Option<&(Credential, PathBuf)>,
        transport: &Transport,
        progress: &dyn Progress,
    ) -> Result<String, Failure> {
        match self.fetch_token(service.clone(), stored.map(|(credential, _)| credential), transport) {
            Err(Failure::Permanent(Error::Denied(denial)))
                if stored.is_some() && matches!(self.access, Access::Pull) =>
            {
                self.is_stale.store(true, Ordering::Relaxed);
                progress.notice(&format!("{denial}; trying without it"));
                self.fetch_token(service, None, transport)
            }
            outcome => outcome,
        }
    }

    fn fetch_token(
        &self,
        TokenService { realm, service, scope }: TokenService,
        credential: Option<&Credential>,
        transport: &Transport,
    ) -> Result<String, Failure> {
        let actions = if matches!(self.access, Access::Push) { "pull,push" } else { "pull" };
        let resource = format!("repository:{}:", self.repository);
        // After a redirect, the registry may ask for another repository's scope.
        let others = scope.split_whitespace().filter(|scope| !scope.starts_with(&resource));
        let mut scopes: Vec<_> =
            [format!("{resource}{actions}")].into_iter().chain(others.map(Into::into)).collect();
        if matches!(credential, Some(Credential::IdentityToken(_))) {
            // OAuth takes them as one field.
            scopes = vec![scopes.join(" ")];
        }
        let mut fields: Vec<_> = scopes.into_iter().map(|scope| ("scope", scope)).collect();
        fields.extend(service.map(|service| ("service", service)));

        let client = transport.client();
        let request = match credential {
            Some(Credential::IdentityToken(token)) => {
                let exchange =
                    [("grant_type", "refresh_token"), ("refresh_token", token), ("client_id", "microagent")];
                fields.extend(exchange.map(|(name, value)| (name, value.to_owned())));
                client.post(realm).form(&fields)
            }
            Some(Credential::Password(user, password)) => {
                client.get(realm).query(&fields).basic_auth(user, Some(password))
            }
            None => client.get(realm).query(&fields),
        };

        let service = format!("the token service of {}", self.registry);
        let unusable = || Error::Refused(format!("{service} gave no usable answer"));
        let response = transport.execute(request.timeout(IDLE_TIMEOUT).build().map_err(|_| unusable())?)?;
        match response.status().as_u16() {
            200 => {}
            403 if !is_from_a_registry(&response) => return Err(transport.intercepted(&response).into()),
            400 | 401 | 403 => return Err(self.denied().into()),
            _ => return Err(response_error(&service, response)),
        }

        let body: TokenResponse = serde_json::from_reader(std::io::BufReader::new(response.take(1 << 20)))
            .map_err(|_| unusable())?;
        let token = [body.token, body.access_token].into_iter().flatten().find(|token| !token.is_empty());
        Ok(token.ok_or_else(unusable)?)
    }

    pub fn denied(&self) -> Error {
        let Self { registry, repository, .. } = self;
        match self.credential.get() {
            _ if !self.may_log_in => Error::Barred(format!(
                "{registry} denied access to {repository}, and this server may not use a stored login for it"
            )),
            Some(Ok(Some((_, file)))) => Error::Denied(format!(
                "{registry} denied the stored login from {} access to {repository}",
                file.display()
            )),
            Some(Err(reason)) => Error::Credentials(format!("{registry} wants a login, but {reason}")),
            _ => Error::Denied(format!(
                "{registry} denied access to {repository}, and no login is stored for it"
            )),
        }
    }
}
