//! SCRAM (RFC 5802) without channel binding. As in Kafka, names and passwords are not normalized.

use std::fmt;
use std::num::NonZeroU32;
use std::ops::RangeInclusive;
use std::str::FromStr;

use aws_lc_rs::{digest, hmac, pbkdf2};
use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;
use uuid::Uuid;

use super::SaslMechanism;

/// The SCRAM iteration counts that Kafka allows.
pub const ITERATION_RANGE: RangeInclusive<u32> = 4096..=16384;
const MALFORMED_MESSAGE_ERROR: &str = "a SCRAM message is malformed";

/// The hash function of a SCRAM mechanism. The discriminant is Kafka's mechanism id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum ScramHash {
    Sha256 = 1,
    Sha512 = 2,
}

impl ScramHash {
    /// All supported hash functions.
    pub const ALL: [Self; 2] = [Self::Sha256, Self::Sha512];

    /// Returns the hash function for Kafka's `mechanism_id`.
    pub fn from_mechanism_id(mechanism_id: i8) -> Option<Self> {
        Self::ALL.into_iter().find(|hash| *hash as i8 == mechanism_id)
    }

    fn get_hmac_algorithm(self) -> hmac::Algorithm {
        match self {
            Self::Sha256 => hmac::HMAC_SHA256,
            Self::Sha512 => hmac::HMAC_SHA512,
        }
    }

    /// Returns the digest length in bytes.
    pub fn output_len(self) -> usize {
        self.get_hmac_algorithm().digest_algorithm().output_len()
    }

    fn compute_digest(self, bytes: &[u8]) -> Vec<u8> {
        digest::digest(self.get_hmac_algorithm().digest_algorithm(), bytes).as_ref().into()
    }

    fn compute_hmac(self, key: &[u8], message: &str) -> Vec<u8> {
        hmac::sign(&hmac::Key::new(self.get_hmac_algorithm(), key), message.as_bytes())
            .as_ref()
            .into()
    }

    /// Computes SCRAM's `SaltedPassword` from `password` and `salt`, with `iterations` rounds of PBKDF2.
    pub fn derive_salted_password(self, password: &[u8], salt: &[u8], iterations: u32) -> Vec<u8> {
        let mut salted_password = vec![0; self.output_len()];
        let iterations = NonZeroU32::new(iterations).unwrap_or(NonZeroU32::MIN);
        let algorithm = match self {
            Self::Sha256 => pbkdf2::PBKDF2_HMAC_SHA256,
            Self::Sha512 => pbkdf2::PBKDF2_HMAC_SHA512,
        };
        pbkdf2::derive(algorithm, iterations, salt, password, &mut salted_password);
        salted_password
    }
}

/// A stored SCRAM credential. It suffices to verify a password, but not to authenticate as the user.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Credential {
    pub hash: ScramHash,
    pub iterations: u32,
    salt: Vec<u8>,
    stored_key: Vec<u8>,
    server_key: Vec<u8>,
}

impl Credential {
    /// Derives a credential from `password`, with a random salt.
    pub fn new(hash: ScramHash, password: &[u8]) -> Self {
        let salt = Uuid::new_v4().into_bytes();
        let iterations = *ITERATION_RANGE.start();
        Self::from_salted_password(
            hash,
            &hash.derive_salted_password(password, &salt, iterations),
            &salt,
            iterations,
        )
    }

    /// Derives a credential from the output of [`ScramHash::derive_salted_password`].
    pub fn from_salted_password(
        hash: ScramHash,
        salted_password: &[u8],
        salt: &[u8],
        iterations: u32,
    ) -> Self {
        let stored_key = hash.compute_digest(&hash.compute_hmac(salted_password, "Client Key"));
        let server_key = hash.compute_hmac(salted_password, "Server Key");
        Self { hash, iterations, salt: salt.into(), stored_key, server_key }
    }

    /// Creates a credential that matches no password, so that a client cannot detect an unknown user.
    ///
    /// The salt is derived from `user` and the secret `key`, so it is the same in every exchange.
    pub fn new_dummy(hash: ScramHash, key: &[u8], user: &str) -> Self {
        let salt = hash.compute_hmac(key, user)[..16].into();
        Self {
            hash,
            iterations: *ITERATION_RANGE.start(),
            salt,
            stored_key: Vec::new(),
            server_key: Vec::new(),
        }
    }

    /// Returns whether `password` derives `stored_key`. The PBKDF2 derivation takes at least 1 ms of CPU time.
    pub fn verify_password(&self, password: &[u8]) -> bool {
        let salted_password =
            self.hash.derive_salted_password(password, &self.salt, self.iterations);
        self.hash
            .compute_digest(&self.hash.compute_hmac(&salted_password, "Client Key"))
            .ct_eq(&self.stored_key)
            .into()
    }
}

impl fmt::Debug for Credential {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(SaslMechanism::Scram(self.hash).name())
    }
}

/// The RFC 5803 format: `MECHANISM$ITERATIONS:SALT$STORED_KEY:SERVER_KEY`.
impl fmt::Display for Credential {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [salt, stored_key_base64, server_key_base64] =
            [&self.salt, &self.stored_key, &self.server_key].map(|bytes| BASE64.encode(bytes));
        write!(
            formatter,
            "{self:?}${}:{salt}${stored_key_base64}:{server_key_base64}",
            self.iterations
        )
    }
}

impl FromStr for Credential {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let [mechanism, iterations, salt, stored_key_base64, server_key_base64] =
            Vec::from_iter(text.split(['$', ':']))[..]
        else {
            return Err(());
        };
        let Ok(SaslMechanism::Scram(hash)) = mechanism.parse() else { return Err(()) };
        let iterations = iterations.parse().map_err(drop)?;
        let salt = BASE64.decode(salt).map_err(drop)?;
        let stored_key = BASE64.decode(stored_key_base64).map_err(drop)?;
        let server_key = BASE64.decode(server_key_base64).map_err(drop)?;
        let is_valid = ITERATION_RANGE.contains(&iterations)
            && [stored_key.len(), server_key.len()] == [hash.output_len(); 2];
        is_valid.then_some(Self { hash, iterations, salt, stored_key, server_key }).ok_or(())
    }
}

/// Returns the values of the leading attributes of `message`, which must match `attribute_prefixes` in order.
fn parse_attributes<'a, const N: usize>(
    message: &'a str,
    attribute_prefixes: [&str; N],
) -> Result<[&'a str; N], &'static str> {
    let attribute_values = message
        .split(',')
        .zip(attribute_prefixes)
        .map_while(|(attribute, prefix)| attribute.strip_prefix(prefix));
    Vec::from_iter(attribute_values).try_into().or(Err(MALFORMED_MESSAGE_ERROR))
}

fn xor_bytes(left_bytes: &[u8], right_bytes: &[u8]) -> Vec<u8> {
    left_bytes
        .iter()
        .zip(right_bytes)
        .map(|(left_byte, right_byte)| left_byte ^ right_byte)
        .collect()
}

/// The server's state in a SCRAM exchange, after the client-first message.
pub struct ScramChallenge {
    /// The user name that the client claims. It is unauthenticated until `verify_proof` succeeds.
    pub user: String,
    /// The SCRAM server-first message to send to the client.
    pub message: String,
    credential: Credential,
    gs2_header: String,
    client_first_bare: String,
    accepted_nonces: [String; 2],
}

impl ScramChallenge {
    /// Parses the client-first `message`. `find_credential` looks up a credential by user name.
    pub fn new(
        message: &[u8],
        find_credential: impl FnOnce(&str) -> Credential,
    ) -> Result<Self, &'static str> {
        let message = str::from_utf8(message).or(Err(MALFORMED_MESSAGE_ERROR))?;
        let ["n" | "y", authorization_id, client_first_bare] =
            Vec::from_iter(message.splitn(3, ','))[..]
        else {
            return Err(MALFORMED_MESSAGE_ERROR);
        };
        let [name, client_nonce] = parse_attributes(client_first_bare, ["n=", "r="])?;
        if !authorization_id.is_empty() && authorization_id.strip_prefix("a=") != Some(name) {
            return Err("the authorization id differs from the user name");
        } else if client_first_bare.split(',').any(|extension| extension == "tokenauth=true") {
            return Err("delegation tokens are not supported");
        }
        let user = name.replace("=2C", ",").replace("=3D", "=");
        let credential = find_credential(&user);
        let combined_nonce = format!("{client_nonce}{}", Uuid::new_v4().simple());
        Ok(Self {
            message: format!(
                "r={combined_nonce},s={},i={}",
                BASE64.encode(&credential.salt),
                credential.iterations
            ),
            gs2_header: BASE64.encode(&message[..message.len() - client_first_bare.len()]),
            client_first_bare: client_first_bare.into(),
            // Before version 2.6.1, librdkafka prepends its nonce a second time.
            accepted_nonces: [format!("{client_nonce}{combined_nonce}"), combined_nonce],
            user,
            credential,
        })
    }

    /// Verifies the client-final `message`, and returns the server-final message if it is valid.
    pub fn verify_proof(&self, message: &[u8]) -> Option<String> {
        let (client_final_message, proof) = str::from_utf8(message).ok()?.rsplit_once(",p=")?;
        let [header, nonce] = parse_attributes(client_final_message, ["c=", "r="]).ok()?;
        let proof = BASE64.decode(proof).ok()?;
        let Credential { hash, stored_key, server_key, .. } = &self.credential;
        let auth_message =
            format!("{},{},{client_final_message}", self.client_first_bare, self.message);
        let is_proof_valid: bool = hash
            .compute_digest(&xor_bytes(&proof, &hash.compute_hmac(stored_key, &auth_message)))
            .ct_eq(stored_key)
            .into();
        let matches_exchange = header == self.gs2_header
            && self.accepted_nonces.iter().any(|accepted_nonce| accepted_nonce == nonce)
            && proof.len() == hash.output_len();
        (is_proof_valid && matches_exchange)
            .then(|| format!("v={}", BASE64.encode(hash.compute_hmac(server_key, &auth_message))))
    }
}

/// Builds the SCRAM client-first message for `user` and `nonce`.
pub(super) fn build_client_first_message(user: &str, nonce: &str) -> String {
    format!("n,,n={},r={nonce}", user.replace('=', "=3D").replace(',', "=2C"))
}

/// Returns the SCRAM client-final message for the server-first message `challenge`, and the expected server-final
/// message.
pub(super) fn build_client_final_message(
    hash: ScramHash,
    password: &str,
    client_first_message: &str,
    challenge: &[u8],
) -> Result<(String, String), &'static str> {
    let client_first_message = &client_first_message["n,,".len()..];
    let challenge = str::from_utf8(challenge).or(Err(MALFORMED_MESSAGE_ERROR))?;
    let [_, client_nonce] = parse_attributes(client_first_message, ["n=", "r="])?;
    let [nonce, salt, iterations] = parse_attributes(challenge, ["r=", "s=", "i="])?;
    let salt = BASE64.decode(salt).or(Err(MALFORMED_MESSAGE_ERROR))?;
    let Ok(iterations @ 4096..=1_000_000) = iterations.parse() else {
        return Err(MALFORMED_MESSAGE_ERROR);
    };
    if !nonce.starts_with(client_nonce) {
        return Err(MALFORMED_MESSAGE_ERROR);
    }
    let salted_password = hash.derive_salted_password(password.as_bytes(), &salt, iterations);
    let client_final_message = format!("c=biws,r={nonce}");
    let credential = Credential::from_salted_password(hash, &salted_password, &salt, iterations);
    let auth_message = format!("{client_first_message},{challenge},{client_final_message}");
    let proof = xor_bytes(
        &hash.compute_hmac(&salted_password, "Client Key"),
        &hash.compute_hmac(&credential.stored_key, &auth_message),
    );
    Ok((
        format!("{client_final_message},p={}", BASE64.encode(proof)),
        format!("v={}", BASE64.encode(hash.compute_hmac(&credential.server_key, &auth_message))),
    ))
}

#[test]
fn exchange_requires_correct_password_and_matching_nonce() {
    for hash in ScramHash::ALL {
        let credential: Credential = Credential::new(hash, b"right").to_string().parse().unwrap();
        assert!(
            credential.verify_password(b"right")
                && !credential.verify_password(b"wrong")
                && !Credential::new_dummy(hash, b"k", "u").verify_password(b"")
        );
        let client_first_message = build_client_first_message("a,=2C", "mine");
        let [challenge, second_challenge] = [(); 2].map(|()| {
            ScramChallenge::new(client_first_message.as_bytes(), |_| credential.clone()).unwrap()
        });
        assert_eq!(challenge.user, "a,=2C");
        let build_response = |password| {
            build_client_final_message(
                hash,
                password,
                &client_first_message,
                challenge.message.as_bytes(),
            )
            .unwrap()
        };
        let (client_final_message, expected) = build_response("right");
        assert_eq!(challenge.verify_proof(client_final_message.as_bytes()), Some(expected));
        assert_eq!(
            [
                challenge.verify_proof(build_response("wrong").0.as_bytes()),
                second_challenge.verify_proof(client_final_message.as_bytes())
            ],
            [None, None]
        );
    }
}
