//! The TLS and SASL login of a connection. Until it completes, frames are limited to `FRAME_BYTES_MAX`, and only
//! ApiVersions and the SASL APIs are accepted.

use std::time::Duration;

use bytes::Bytes;
use uringlog_io::SendQueue;
use uringlog_wire::messages::{
    ApiKey, SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest,
    SaslHandshakeResponse,
};
use uringlog_wire::security::{SaslMechanism, ScramChallenge, parse_subject};
use uringlog_wire::{
    FrameBuffer, Header, ProtocolError, ResponseError, Stream, decode_request, encode_response,
};

use crate::api;
use crate::context::ReactorContext;
use crate::security::ANONYMOUS;

pub(super) const FRAME_BYTES_MAX: usize = 8 << 10;
/// The minimum interval between a reactor's SASL/PLAIN password checks once `PLAIN_LOGIN_BURST_WINDOW` is
/// consumed. Each check blocks the reactor for at least 1 ms.
const PLAIN_LOGIN_INTERVAL: Duration = Duration::from_millis(4);
const PLAIN_LOGIN_BURST_WINDOW: Duration = Duration::from_millis(100);
const INVALID_CREDENTIALS_MESSAGE: &str = "invalid user name or password";

/// The next message that the login expects.
enum LoginStage {
    Handshake,
    ClientFirst(SaslMechanism),
    ClientFinal(Box<ScramChallenge>),
    /// Authentication failed. At `delay_deadline`, `response` is sent and the connection is closed
    /// with `reason`.
    Rejected {
        response: Bytes,
        reason: String,
    },
}

pub(super) struct LoginStateMachine {
    listener_index: usize,
    stage: LoginStage,
    /// Whether SASL tokens have no Kafka request header, as is the case after SaslHandshake version
    /// 0.
    uses_raw_tokens: bool,
    pub(super) deadline: Duration,
    /// The time until which a failed login or a rate-limited password check is delayed.
    delay_deadline: Duration,
}

pub(super) enum LoginAction {
    /// The login needs more input or, with `Some(deadline)`, must be polled again at `deadline`.
    Wait(Option<Duration>),
    Continue,
    /// The next frame is an ApiVersions request, which the caller handles.
    HandleApiVersions,
    /// Authentication succeeded. The value is the user name.
    Authenticated(String),
}

fn build_protocol_error(reason: impl std::fmt::Display) -> ProtocolError {
    ProtocolError(reason.to_string().into())
}

impl LoginStateMachine {
    /// Creates the login state for a connection on listener `listener_index`. Returns `None` if the
    /// listener uses neither TLS nor SASL.
    pub(super) fn new(context: &ReactorContext, listener_index: usize) -> Option<Box<Self>> {
        let protocol = context.shared.security.listeners[listener_index].endpoint.protocol;
        let now = context.now.monotonic;
        let deadline = now + context.shared.settings.login_timeout;
        (protocol.has_tls || protocol.has_sasl).then(|| {
            Box::new(Self {
                listener_index,
                stage: LoginStage::Handshake,
                uses_raw_tokens: false,
                deadline,
                delay_deadline: now,
            })
        })
    }

    pub(super) fn poll_login(
        &mut self,
        context: &mut ReactorContext,
        stream: &Stream,
        frame_buffer: &mut FrameBuffer,
        send_queue: &mut SendQueue,
    ) -> Result<LoginAction, ProtocolError> {
        if stream.is_handshaking() {
            return Ok(LoginAction::Wait(None));
        } else if !context.shared.security.listeners[self.listener_index].endpoint.protocol.has_sasl
        {
            let user = stream.get_peer_certificate().map_or(Some(ANONYMOUS.into()), parse_subject);
            return user
                .map(LoginAction::Authenticated)
                .ok_or(build_protocol_error("the client certificate has no subject"));
        }
        let frame = frame_buffer.peek_frame();
        if let Some((frame_length, _)) = frame
            && frame_length > FRAME_BYTES_MAX
        {
            return Err(build_protocol_error(format_args!(
                "frame length {frame_length} exceeds the limit of {FRAME_BYTES_MAX} bytes before authentication; check that the client's security.protocol matches this listener"
            )));
        } else if context.now.monotonic < self.delay_deadline {
            return Ok(LoginAction::Wait(Some(self.delay_deadline)));
        } else if let LoginStage::Rejected { response, reason } = &self.stage {
            send_queue.push(response.clone());
            return Err(build_protocol_error(reason));
        }
        let Some((frame_length, received_bytes)) =
            frame.filter(|(frame_length, received_bytes)| received_bytes.len() == *frame_length)
        else {
            return Ok(LoginAction::Wait(None));
        };
        if matches!(self.stage, LoginStage::ClientFirst(SaslMechanism::Plain))
            && !self.try_admit_password_check(context)
        {
            return Ok(LoginAction::Wait(Some(self.delay_deadline)));
        }
        let header = if self.uses_raw_tokens {
            None
        } else {
            api::validate_frame_header(&context.shared.settings, frame_length, received_bytes)?
        };
        let mut take_frame = || frame_buffer.take_frame().expect("the frame is complete").freeze();
        match (header, &self.stage) {
            (None, _) => self.handle_sasl_authenticate(context, None, &take_frame(), send_queue),
            (Some(Header { api: ApiKey::ApiVersions, .. }), LoginStage::Handshake) => {
                Ok(LoginAction::HandleApiVersions)
            }
            (Some(header @ Header { api: ApiKey::SaslHandshake, .. }), LoginStage::Handshake) => {
                self.handle_sasl_handshake(context, header, take_frame(), send_queue)
            }
            (
                Some(header @ Header { api: ApiKey::SaslAuthenticate, .. }),
                LoginStage::ClientFirst(_) | LoginStage::ClientFinal(_),
            ) => {
                // The error of `decode_request` is discarded, because it might contain
                // `auth_bytes`.
                let request: SaslAuthenticateRequest = decode_request(&header, take_frame())
                    .or(Err(build_protocol_error("the SaslAuthenticate request is malformed")))?;
                self.handle_sasl_authenticate(
                    context,
                    Some(header),
                    &request.auth_bytes,
                    send_queue,
                )
            }
            (Some(Header { api, .. }), _) => Err(build_protocol_error(format_args!(
                "unexpected {api:?} request before SASL authentication completed; check that the client's security.protocol matches this listener"
            ))),
        }
    }

    /// Applies the rate limit of one PLAIN password check per `PLAIN_LOGIN_INTERVAL`. Sets
    /// `delay_deadline` and returns false if `plain_login_rate_limit_time` is more than
    /// `PLAIN_LOGIN_BURST_WINDOW` in the future.
    fn try_admit_password_check(&mut self, context: &mut ReactorContext) -> bool {
        let now = context.now.monotonic;
        let rate_limit_time = context.plain_login_rate_limit_time;
        if rate_limit_time > now + PLAIN_LOGIN_BURST_WINDOW {
            // `delay_deadline` has a random backoff of 10–210 ms, so that one client cannot
            // monopolize the rate limit.
            self.delay_deadline =
                now + PLAIN_LOGIN_BURST_WINDOW.mul_f32(0.1 + 2.0 * fastrand::f32());
            return false;
        }
        context.plain_login_rate_limit_time = rate_limit_time.max(now) + PLAIN_LOGIN_INTERVAL;
        true
    }

    /// Returns whether `user` authenticated with a credential from the cluster metadata, rather
    /// than from `sasl.users.file`, `sasl.jaas.config` or a certificate.
    pub(super) fn uses_stored_credential(&self, context: &ReactorContext, user: &str) -> bool {
        let security = &context.shared.security;
        let listener = &security.listeners[self.listener_index];
        let is_jaas_user = matches!(self.stage, LoginStage::ClientFirst(SaslMechanism::Plain))
            && listener.has_plain_users();
        listener.endpoint.protocol.has_sasl && !is_jaas_user && !security.is_file_user(user)
    }

    fn handle_sasl_handshake(
        &mut self,
        context: &mut ReactorContext,
        header: Header,
        frame: Bytes,
        send_queue: &mut SendQueue,
    ) -> Result<LoginAction, ProtocolError> {
        let request: SaslHandshakeRequest = decode_request(&header, frame)?;
        let enabled_mechanisms =
            &context.shared.security.listeners[self.listener_index].sasl_mechanisms;
        let response = SaslHandshakeResponse::default().with_mechanisms(
            enabled_mechanisms
                .iter()
                .map(|enabled_mechanism| enabled_mechanism.name().into())
                .collect(),
        );
        let Some(&mechanism) = enabled_mechanisms
            .iter()
            .find(|enabled_mechanism| enabled_mechanism.name() == &*request.mechanism)
        else {
            let response = encode_response(
                &header,
                &response.with_error_code(ResponseError::UnsupportedSaslMechanism.code()),
            )?;
            return Ok(self.reject_login(
                context,
                response,
                format!(
                    "SASL mechanism {:.40} is not in sasl.enabled.mechanisms",
                    request.mechanism.escape_debug().to_string()
                ),
            ));
        };
        self.stage = LoginStage::ClientFirst(mechanism);
        self.uses_raw_tokens = header.version == 0;
        send_queue.push(encode_response(&header, &response)?);
        Ok(LoginAction::Continue)
    }

    /// Returns the server's token in response to `token`, and the next action. An error never includes the user name,
    /// which may be a mistyped password.
    fn evaluate_token(
        &mut self,
        context: &ReactorContext,
        token: &[u8],
    ) -> Result<(String, LoginAction), &'static str> {
        let security = &context.shared.security;
        let access_metadata = &context.metadata.acl_index.access_metadata;
        match &self.stage {
            LoginStage::ClientFirst(SaslMechanism::Scram(hash)) => {
                let challenge = ScramChallenge::new(token, |user| {
                    security.get_credential(access_metadata, user, &[*hash])
                })?;
                let message = challenge.message.clone();
                self.stage = LoginStage::ClientFinal(challenge.into());
                Ok((message, LoginAction::Continue))
            }
            LoginStage::ClientFinal(challenge) => Ok((
                challenge.verify_proof(token).ok_or(INVALID_CREDENTIALS_MESSAGE)?,
                LoginAction::Authenticated(challenge.user.clone()),
            )),
            _ => {
                let token_fields =
                    Vec::from_iter(str::from_utf8(token).unwrap_or_default().split('\0'));
                let [authorization_id, user, password] = token_fields[..] else {
                    return Err("the PLAIN message does not have 3 NUL-separated UTF-8 fields");
                };
                if !authorization_id.is_empty() && authorization_id != user {
                    return Err("the authorization id must be empty or equal to the user name");
                }
                let credential = security.get_plain_credential(
                    access_metadata,
                    &security.listeners[self.listener_index],
                    user,
                );
                (credential.verify_password(password.as_bytes()) && !password.is_empty())
                    .then(|| (String::new(), LoginAction::Authenticated(user.into())))
                    .ok_or(INVALID_CREDENTIALS_MESSAGE)
            }
        }
    }

    fn handle_sasl_authenticate(
        &mut self,
        context: &ReactorContext,
        header: Option<Header>,
        token: &[u8],
        send_queue: &mut SendQueue,
    ) -> Result<LoginAction, ProtocolError> {
        let response = SaslAuthenticateResponse::default().with_error_message(None);
        match self.evaluate_token(context, token) {
            Ok((token, action)) => {
                send_queue.push(match header {
                    Some(header) => {
                        encode_response(&header, &response.with_auth_bytes(token.into()))?
                    }
                    None => [&(token.len() as u32).to_be_bytes(), token.as_bytes()].concat().into(),
                });
                Ok(action)
            }
            Err(reason) => {
                let response = response
                    .with_error_code(ResponseError::SaslAuthenticationFailed.code())
                    .with_error_message(Some(format!("Authentication failed: {reason}").into()));
                let response =
                    header.map(|header| encode_response(&header, &response)).transpose()?;
                Ok(self.reject_login(
                    context,
                    response.unwrap_or_default(),
                    format!("SASL authentication failed: {reason}"),
                ))
            }
        }
    }

    fn reject_login(
        &mut self,
        context: &ReactorContext,
        response: Bytes,
        reason: String,
    ) -> LoginAction {
        self.stage = LoginStage::Rejected { response, reason };
        self.delay_deadline = context.now.monotonic + context.shared.settings.failed_login_delay;
        LoginAction::Continue
    }
}
