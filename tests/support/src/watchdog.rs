//! Ends a run in which a test is stuck, and says why. Cargo would wait for ever, and show no test's failure.

use std::io::Write;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, Once};
use std::time::Duration;

const LIMIT: Duration = Duration::from_secs(900);

/// A test that has failed may be stuck in joining a thread, so the panics are kept.
static PANICS: Mutex<String> = Mutex::new(String::new());

fn thread_name() -> String {
    std::thread::current().name().unwrap_or("a thread").into()
}

/// Watches the calling test until it is dropped.
pub struct Watchdog {
    _alive: mpsc::Sender<()>,
}

impl Watchdog {
    pub fn new(logs: impl FnOnce() -> String + Send + 'static) -> Self {
        static HOOK: Once = Once::new();
        HOOK.call_once(|| {
            let usual = std::panic::take_hook();
            std::panic::set_hook(Box::new(move |panic| {
                *PANICS.lock().unwrap() += &format!("{} {panic}\n", thread_name());
                usual(panic);
            }));
        });
        let (test, (_alive, ended)) = (thread_name(), mpsc::channel());
        std::thread::spawn(move || {
            // Release builds run the benchmarks and the long forms of tests.
            if cfg!(debug_assertions) && ended.recv_timeout(LIMIT) == Err(RecvTimeoutError::Timeout) {
                // Unlike `eprintln!`, this is not captured.
                writeln!(std::io::stderr(), "{}{}{test} is stuck", logs(), PANICS.lock().unwrap()).ok();
                std::process::exit(101);
            }
        });
        Self { _alive }
    }
}
