//! Every route against every role, and against no token.

use crate::callers::Caller;
use crate::rest::operations;
use std::collections::BTreeSet;
use test_support::world::World;

/// Who gets past the check of roles: `A` an admin of all spaces, `a` one of this space, `u` a user,
/// `t` a taker, `v` a viewer, `e` an admin of another space, and `-` somebody without a good token.
const TABLE: &str = "
    Aautve- GET    /healthz
    Aautve- GET    /readyz
    Aautve- GET    /openapi.json
    Aautve  GET    /metrics
    Aautve- GET    /
    Aautve- GET    /web/{file}
    Aautve  POST   /v1/sign-ins
    Aautve- POST   /v1/session
    Aautve  DELETE /v1/session
    A       GET    /v1/backup
    A       POST   /v1/tokens
    A       GET    /v1/tokens
    A       DELETE /v1/tokens/{name}
    A       POST   /v1/admin-token
    A       GET    /v1/quotas
    A       PUT    /v1/quotas/{user}
    A       GET    /v1/audit
    Aautve  GET    /v1/spaces
    Aa      PUT    ~
    Aau v   GET    ~
    Aautv   GET    ~/account
    Aau v   GET    ~/usage
    Aau v   GET    ~/events
    Aau v   GET    ~/trend
    Aau     POST   ~/write
    Aau v   POST   ~/read
    Aaut    POST   ~/take
    Aau v   POST   ~/count
    Aau v   POST   ~/watch
    Aaut    POST   ~/leases/{lease}/renew
    Aaut    POST   ~/leases/{lease}/release
    Aaut    POST   ~/leases/{lease}/complete
    Aaut    PUT    ~/leases/{lease}/stdout
    Aaut    PUT    ~/leases/{lease}/stderr
    Aaut    PUT    ~/leases/{lease}/files/{path}
    Aaut    PUT    ~/leases/{lease}/checkpoint
    Aau     POST   ~/batches
    Aau     POST   ~/batches/{id}/jobs
    Aau     POST   ~/batches/{id}/close
    Aau     POST   ~/parts
    Aau     DELETE ~/parts/{id}
    Aau v   GET    ~/batches
    Aau v   GET    ~/batches/{id}
    Aau v   GET    ~/batches/{id}/results
    Aau v   GET    ~/batches/{id}/why
    Aau v   GET    ~/batches/{id}/failures
    Aau v   GET    ~/batches/{id}/timeline
    Aau v   GET    ~/batches/{id}/report
    Aau v   GET    ~/batches/{id}/steps
    Aau v   POST   ~/summaries
    Aau v   GET    ~/batches/{id}/archive
    Aau     GET    ~/batches/{id}/descriptions
    Aau v   GET    ~/services
    Aau v   GET    ~/services/{name}/openapi.json
    Aau     POST   ~/services/{name}/call
    Aau     POST   ~/services/{name}/batches
    Aau     POST   ~/batches/{id}/source
    Aau     POST   ~/batches/{id}/cancel
    Aau     POST   ~/batches/{id}/hold
    Aau     POST   ~/batches/{id}/release
    Aau     POST   ~/batches/{id}/retry
    Aau     POST   ~/batches/{id}/goal
    Aau     DELETE ~/batches/{id}
    Aau v   GET    ~/jobs
    Aau v   GET    ~/jobs/{id}
    Aau v   GET    ~/jobs/{id}/spec
    Aau v   GET    ~/jobs/{id}/stdout
    Aau v   GET    ~/jobs/{id}/stderr
    Aau v   GET    ~/jobs/{id}/files/{path}
    Aau     POST   ~/jobs/{id}/cancel
    Aau     POST   ~/jobs/{id}/hold
    Aau     POST   ~/jobs/{id}/release
    Aau     POST   ~/jobs/{id}/retry
    Aau     DELETE ~/jobs/{id}
    Aaut    POST   ~/files
    Aautv   GET    ~/files/{hash}
    Aaut    POST   ~/missing-files
    Aau v   POST   ~/wanted-files
    Aaut    PUT    ~/uploads/{upload}
    Aaut    GET    ~/uploads/{upload}
    Aau v   GET    ~/data
    Aau v   GET    ~/data/{name}
    Aau     PUT    ~/data/{name}
    Aau     DELETE ~/data/{name}
    Aaut    POST   ~/exchange
    Aau v   GET    ~/limits
    Aa      PUT    ~/limits/{name}
    Aa      DELETE ~/limits/{name}
    Aau v   GET    ~/takers
    Aau     POST   ~/takers/{name}/drain
    Aau     POST   ~/takers/{name}/stop
    Aau v   GET    ~/takers/{name}/sensors
    Aau     POST   ~/takers/{name}/remedies
    Aau v   GET    ~/incidents
    Aau v   POST   ~/quotes
    Aau     POST   ~/folder-checks
    Aaut    POST   ~/pilot-tokens
    Aa      DELETE ~";

fn rows() -> impl Iterator<Item = (&'static str, &'static str, &'static str)> {
    TABLE.lines().skip(1).map(|line| (&line[4..12], line[12..19].trim(), &line[19..]))
}

#[test]
fn every_route_has_a_row() {
    let listed =
        rows().map(|(_, method, path)| (path.replacen('~', "/v1/spaces/{space}", 1), method.to_lowercase()));
    assert_eq!(listed.collect::<BTreeSet<_>>(), operations(&space_server::openapi()));
}

#[test]
fn each_role_passes_on_its_routes_and_on_no_other() {
    let world = World::new();
    let callers = [
        ('-', Caller::with(&world, None)),
        ('-', Caller::with(&world, Some("wrong".into()))),
        ('e', Caller::new(&world, "e", "other=admin")),
        ('v', Caller::new(&world, "v", "viewer")),
        ('t', Caller::new(&world, "t", "taker")),
        ('u', Caller::new(&world, "u", "user")),
        ('a', Caller::new(&world, "a", "main=admin")),
        ('A', Caller::new(&world, "all", "admin")),
    ];
    for (allowed, method, path) in rows() {
        let path = path.split('/').map(|part| if part.starts_with('{') { "1" } else { part });
        let route = format!("{method} {}", path.collect::<Vec<_>>().join("/"));
        for (letter, caller) in &callers {
            let status = caller.request(&route, "").send().unwrap().status().as_u16();
            let is_right = match letter {
                _ if allowed.contains(*letter) => !matches!(status, 401 | 403 | 500..),
                '-' => status == 401,
                _ => status == 403,
            };
            assert!(is_right, "{route} answers {letter} with {status}");
        }
    }
}
