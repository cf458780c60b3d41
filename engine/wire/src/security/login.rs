//! The client side of SASL, as a state machine that consumes responses and produces request frames.

use std::sync::Arc;

use bytes::Bytes;
use kafka_protocol::messages::{
    SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest, SaslHandshakeResponse,
};
use uuid::Uuid;

use super::{SaslMechanism, scram};
use crate::{decode_response, encode_request};

/// The SaslHandshake version. Every broker since Kafka 1.0 supports it and `AUTHENTICATE_VERSION`.
const HANDSHAKE_VERSION: i16 = 1;
const AUTHENTICATE_VERSION: i16 = 0;
const CLIENT_ID: &str = "uringlog";

pub(super) struct SaslAccount {
    pub(super) mechanism: SaslMechanism,
    pub(super) user: String,
    pub(super) password: String,
}

/// The response that the client expects next.
enum ExpectedResponse {
    Handshake,
    /// The SCRAM server-first message. Holds the client-first message that was sent.
    Challenge(String),
    /// The server's final message. Holds the expected text, which is empty for PLAIN.
    ServerFinal(String),
}

/// One SASL authentication exchange. It performs no I/O.
pub struct SaslLogin {
    account: Arc<SaslAccount>,
    expected_response: ExpectedResponse,
}

impl SaslLogin {
    /// Starts a SASL exchange for `account`, and returns it with its SaslHandshake request frame.
    pub(super) fn new(account: Arc<SaslAccount>) -> (Self, Bytes) {
        let request =
            SaslHandshakeRequest::default().with_mechanism(account.mechanism.name().into());
        let frame = encode_request(&request, HANDSHAKE_VERSION, 0, CLIENT_ID)
            .expect("a SaslHandshake request is encodable");
        (Self { account, expected_response: ExpectedResponse::Handshake }, frame)
    }

    /// Handles a response frame without its length prefix.
    ///
    /// Returns the next request frame, or `None` once authentication has succeeded.
    pub fn handle_response(&mut self, response: Bytes) -> Result<Option<Bytes>, String> {
        let SaslAccount { mechanism, user, password } = &*self.account;
        let (token, next_response) = match (&self.expected_response, *mechanism) {
            (ExpectedResponse::Handshake, SaslMechanism::Plain) => {
                check_handshake(response, *mechanism)?;
                (format!("\0{user}\0{password}"), ExpectedResponse::ServerFinal(String::new()))
            }
            (ExpectedResponse::Handshake, SaslMechanism::Scram(_)) => {
                check_handshake(response, *mechanism)?;
                let client_first_message =
                    scram::build_client_first_message(user, &Uuid::new_v4().simple().to_string());
                (client_first_message.clone(), ExpectedResponse::Challenge(client_first_message))
            }
            (ExpectedResponse::Challenge(client_first_message), SaslMechanism::Scram(hash)) => {
                let (client_final_message, server_final_message) =
                    scram::build_client_final_message(
                        hash,
                        password,
                        client_first_message,
                        &decode_auth_token(response)?,
                    )?;
                (client_final_message, ExpectedResponse::ServerFinal(server_final_message))
            }
            (
                ExpectedResponse::ServerFinal(expected) | ExpectedResponse::Challenge(expected),
                _,
            ) => {
                return (decode_auth_token(response)? == expected)
                    .then_some(None)
                    .ok_or("the broker's final SASL message does not prove that it has the user's credential".into());
            }
        };
        self.expected_response = next_response;
        let request = SaslAuthenticateRequest::default().with_auth_bytes(token.into());
        encode_request(&request, AUTHENTICATE_VERSION, 0, CLIENT_ID)
            .map(Some)
            .map_err(|error| error.to_string())
    }
}

fn check_handshake(response: Bytes, mechanism: SaslMechanism) -> Result<(), String> {
    let (_, response): (_, SaslHandshakeResponse) =
        decode_response(response, HANDSHAKE_VERSION).map_err(|error| error.to_string())?;
    let enabled_mechanisms = Vec::from_iter(
        response.mechanisms.iter().map(|mechanism_name| mechanism_name.escape_debug().to_string()),
    );
    match (response.error_code, enabled_mechanisms.is_empty()) {
        (0, _) => Ok(()),
        (_, true) => Err("the listener does not use SASL; check security.protocol".into()),
        _ => Err(format!(
            "the listener does not enable {}, only {}; check sasl.mechanism",
            mechanism.name(),
            enabled_mechanisms.join(", ")
        )),
    }
}

fn decode_auth_token(response: Bytes) -> Result<Bytes, String> {
    let (_, response): (_, SaslAuthenticateResponse) =
        decode_response(response, AUTHENTICATE_VERSION).map_err(|error| error.to_string())?;
    match response.error_code {
        0 => Ok(response.auth_bytes),
        code => Err(response
            .error_message
            .map_or(format!("error code {code}"), |message| message.escape_debug().to_string())),
    }
}
