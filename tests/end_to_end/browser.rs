//! Chromium, driven over WebDriver.

use serde_json::{Value, json};
use std::sync::{PoisonError, RwLock, RwLockReadGuard};
use test_support::world::{Process, World, until};

const ELEMENT: &str = "element-6066-11e4-a52e-4f735466cecf";
pub const ENTER: &str = "\u{e007}";
pub const ESCAPE: &str = "\u{e00c}";
pub const HOME: &str = "\u{e011}";
pub const TAB: &str = "\u{e004}";

/// Chromium drops its requests whenever the machine's network interfaces change. A test that changes them holds this for writing.
pub static INTERFACES: RwLock<()> = RwLock::new(());

pub struct Browser {
    http: reqwest::blocking::Client,
    session: String,
    _driver: Process,
    _interfaces: RwLockReadGuard<'static, ()>,
}

impl Browser {
    /// It saves downloads in the folder `downloads`, and resolves no name.
    pub fn new(world: &World) -> Self {
        let _interfaces = INTERFACES.read().unwrap_or_else(PoisonError::into_inner);
        let log = std::fs::File::create(world.path("driver.out")).unwrap();
        let mut command = world.command("chromedriver");
        let driver =
            world.spawn(command.arg("--port=0").env("HOME", world.path("")).stdout(log), "driver.log");
        let port: u16 = until("the driver listens", || {
            world.read("driver.out").split_once("successfully on port ")?.1.split_once('.')?.0.parse().ok()
        });
        let http =
            reqwest::blocking::Client::builder().no_proxy().timeout(std::time::Duration::from_secs(120));
        let mut browser = Self {
            http: http.build().unwrap(),
            session: format!("http://127.0.0.1:{port}/session"),
            _driver: driver,
            _interfaces,
        };
        let options = json!({
            "args": ["--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", "--no-proxy-server",
                "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.*", "--window-size=1280,900"],
            "prefs": { "download.default_directory": world.path("downloads") },
        });
        let wanted = json!({ "goog:chromeOptions": options, "goog:loggingPrefs": { "browser": "SEVERE" }, "acceptInsecureCerts": true });
        let session = browser.post("", json!({ "capabilities": { "alwaysMatch": wanted } }));
        browser.session += &format!("/{}", session["sessionId"].as_str().unwrap());
        browser
    }

    fn try_post(&self, path: &str, body: Value) -> Result<Value, Value> {
        let response =
            self.http.post(format!("{}{path}", self.session)).body(body.to_string()).send().unwrap();
        let is_success = response.status().is_success();
        let value = serde_json::from_str::<Value>(&response.text().unwrap()).unwrap()["value"].take();
        if is_success { Ok(value) } else { Err(value) }
    }

    #[track_caller]
    fn post(&self, path: &str, body: Value) -> Value {
        self.try_post(path, body).unwrap()
    }

    pub fn open(&self, url: &str) {
        self.post("/url", json!({ "url": url.trim() }));
    }

    #[track_caller]
    pub fn eval(&self, expression: &str) -> Value {
        self.post("/execute/sync", json!({ "script": format!("return {expression}"), "args": [] }))
    }

    pub fn go(&self, page: &str) {
        self.eval(&format!("location.hash = {}", json!(format!("#/main/{page}"))));
    }

    pub fn text(&self) -> String {
        self.eval("document.body.innerText").as_str().unwrap().into()
    }

    /// Returns once the page has all these words.
    #[track_caller]
    pub fn shows(&self, all: &[&str]) {
        until(&format!("the page shows {all:?}"), || {
            std::thread::sleep(std::time::Duration::from_millis(50));
            Some(self.text()).filter(|text| all.iter().all(|words| text.contains(words)))
        });
    }

    #[track_caller]
    fn act(&self, xpath: &str, action: &str, body: Value) {
        until(&format!("{xpath} takes a {action}"), || {
            let found = self.try_post("/element", json!({ "using": "xpath", "value": xpath })).ok()?;
            self.try_post(&format!("/element/{}/{action}", found[ELEMENT].as_str()?), body.clone()).ok()
        });
    }

    /// Clicks the last link or button with this text.
    #[track_caller]
    pub fn click(&self, text: &str) {
        self.act(&format!("(//a|//button)[normalize-space()='{text}'][last()]"), "click", json!({}));
    }

    #[track_caller]
    pub fn fill(&self, xpath: &str, keys: &str) {
        self.act(xpath, "value", json!({ "text": keys }));
    }

    /// Types into whatever has the focus.
    pub fn press(&self, keys: &str) {
        let strokes = keys
            .chars()
            .flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({ "type": kind, "value": key })));
        self.post(
            "/actions",
            json!({ "actions": [{ "type": "key", "id": "keys", "actions": strokes.collect::<Vec<_>>() }] }),
        );
    }

    /// Saves the whole page as `NAME.png` in the folder that `SCREENSHOTS` names, if it is set.
    pub fn screenshot(&self, name: &str) {
        use base64::prelude::{BASE64_STANDARD, Engine};
        let Some(folder) = std::env::var_os("SCREENSHOTS") else { return };
        let clip = self.eval(
            "({ x: 0, y: 0, width: innerWidth, height: document.documentElement.scrollHeight, scale: 1 })",
        );
        let params = json!({ "captureBeyondViewport": true, "clip": clip });
        let shot =
            self.post("/goog/cdp/execute", json!({ "cmd": "Page.captureScreenshot", "params": params }));
        let path = std::path::Path::new(&folder).join(format!("{name}.png"));
        std::fs::write(path, BASE64_STANDARD.decode(shot["data"].as_str().unwrap()).unwrap()).unwrap();
    }

    pub fn be_a_phone(&self) {
        let params = json!({ "width": 375, "height": 700, "deviceScaleFactor": 1, "mobile": false });
        self.post(
            "/goog/cdp/execute",
            json!({ "cmd": "Emulation.setDeviceMetricsOverride", "params": params }),
        );
    }

    /// Failed scripts and violations of the page's policy since this was last asked.
    pub fn errors(&self) -> Vec<Value> {
        let log = self.post("/se/log", json!({ "type": "browser" }));
        log.as_array().unwrap().iter().filter(|entry| entry["source"] != "network").cloned().collect()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!(
                "{:?}",
                self.try_post(
                    "/execute/sync",
                    json!({ "script": "return document.body.innerText", "args": [] })
                )
            );
        }
        self.http.delete(&self.session).send().ok();
    }
}
