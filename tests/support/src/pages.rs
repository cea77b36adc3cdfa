//! What each page of the dashboard asks for. A test compares this with what a browser does, and a
//! benchmark replays it.

/// A page, and its requests under `/v1/spaces`, where batch 1 is finished and has failed jobs.
pub const PAGES: [(&str, &[&str]); 5] = [
    (
        "",
        &[
            "/main/trend?since=600s",
            "/main/batches?order=newest&max=20",
            "/main/events?notable=true&latest=true&max=10",
        ],
    ),
    (
        "batches/1",
        &[
            "/main/batches/1",
            "/main/batches/1/failures",
            "/main/batches/1/timeline",
            "/main/jobs?batch=1&stdout=true&max=25",
        ],
    ),
    (
        "jobs/1.1",
        &[
            "/main/jobs/1.1?data=true",
            "/main/jobs/1.1/stderr",
            "/main/jobs/1.1/spec?as_run=true",
            "/main/jobs/1.1",
        ],
    ),
    ("sites", &["/main/takers", "/main/usage", "/main/incidents"]),
    ("spaces", &[""]),
];
