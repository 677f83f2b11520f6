//! TLS, tokens and limits.

use std::process::Command;

use collsynth_client::{Client, ConnectOptions};
use tempfile::TempDir;
use tonic::Code;

use crate::postgres::Postgres;
use crate::support::*;

#[tokio::test]
async fn over_tls_each_role_may_do_only_its_own_work() {
    let (postgres, folder) = (Postgres::start(), TempDir::new().unwrap());
    let certify = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=test \
                   -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
    assert!(
        Command::new("openssl")
            .args(certify.split_whitespace())
            .current_dir(&folder)
            .output()
            .unwrap()
            .status
            .success()
    );
    let token = |role: &str| format!("{role}-0123456789abcdef");
    let tokens = ["agent", "scheduler", "operator"].map(|role| format!("{role} {}\n", token(role)));
    std::fs::write(folder.path().join("tokens"), tokens.concat()).unwrap();
    let serve = format!(
        "serve --database-url {} --tokens tokens --tls-cert cert --tls-key key",
        postgres.url
    );
    let server = Server::start(collsynth(&serve).current_dir(&folder));

    let (mut id, request) = (String::new(), small(0));
    for (role, expected) in [
        ("operator", [Code::Ok; 3]),
        ("scheduler", [Code::Ok, Code::Ok, Code::PermissionDenied]),
        ("agent", [Code::PermissionDenied, Code::Ok, Code::PermissionDenied]),
        ("stranger", [Code::Unauthenticated; 3]),
    ] {
        std::fs::write(folder.path().join(role), token(role)).unwrap();
        let options = ConnectOptions {
            token_file: Some(folder.path().join(role)),
            ca_file: Some(folder.path().join("cert")),
        };
        let client = Client::connect(&server.url, &options).await.unwrap();
        let planned =
            client.request_plan(&request, NO_SEARCH).await.map(|answer| id = answer.plan.id);
        let results =
            [planned, client.fetch_plan(&id).await.map(drop), client.pin_plan(&id).await.map(drop)];
        assert_eq!(
            results.map(|result| result.map_or_else(|error| error.code(), |()| Code::Ok)),
            expected,
            "{role}"
        );

        let mut curl = Command::new("curl");
        curl.args([
            "--fail",
            "--cacert",
            "cert",
            "--noproxy",
            "*",
            "--user",
            &format!("me:{}", token(role)),
            &server.url,
        ]);
        assert_eq!(
            curl.current_dir(&folder).output().unwrap().status.success(),
            role == "operator"
        );
    }
    assert!(Client::connect(&server.url, &ConnectOptions::default()).await.is_err());
}

#[test]
fn an_open_address_needs_tls_and_tokens_or_a_flag() {
    // An address for documentation, which no machine has, so nothing could listen on it.
    let output = collsynth("serve --listen 192.0.2.1:7470").output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8(output.stderr).unwrap().contains("--insecure"));
}

#[tokio::test]
async fn a_full_queue_and_too_many_calls_are_refused_for_now() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "--workers 0 --max-queued 1 --max-rate 5");
    let client = server.client().await;
    let waiting = client.clone();
    tokio::spawn(async move { waiting.request_plan(&small(0), NO_SEARCH).await });
    until(async || postgres.count("entries").await == 1).await;
    let error = client.request_plan(&small(1), NO_SEARCH).await.unwrap_err();
    assert!(error.is_transient() && error.reason().unwrap() == "QUEUE_FULL");
    assert_eq!(postgres.count("entries").await, 1);
    let calls = futures::future::join_all((0..50).map(|_| client.stats())).await;
    assert!(
        calls
            .into_iter()
            .any(|call| call.is_err_and(|error| error.reason().unwrap() == "RATE_LIMITED"))
    );
}
