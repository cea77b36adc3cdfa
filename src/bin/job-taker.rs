//! The entry point of `job-taker`.

/// With thousands of calls a second, the system's allocator would take a third of the taker's time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() {
    jobspace::job_taker()
}
