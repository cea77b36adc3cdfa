//! The entry point of `job-taker`.

fn main() {
    jobspace::job_taker()
}
