//! The dashboard in headless Chromium.
//!
//! If `LINA_SCREENSHOTS` is set, the test also saves screenshots in that directory.

use base64::prelude::{BASE64_STANDARD, Engine};
use lina_testbed::{find_free_port, wait_until};

use super::*;

const HTML_INJECTION: &str = "<img src=x onerror=\"document.title='run'\">";

/// A WebDriver session.
struct Browser {
    address: String,
    session_id: String,
    _driver: ChildProcess,
}

impl Browser {
    fn open(url: &str) -> Self {
        let port = find_free_port();
        let driver = ChildProcess::spawn(
            Command::new("chromedriver").arg(format!("--port={port}")).stdout(Stdio::null()),
        );
        let address = format!("127.0.0.1:{port}");
        wait_until("chromedriver is listening", || TcpStream::connect(&address).is_ok());

        let mut flags = vec![
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--disable-background-networking",
            "--disable-component-update",
            "--hide-scrollbars",
        ];
        if rustix::process::geteuid().is_root() {
            flags.push("--no-sandbox");
        }
        let session_request =
            json!({"capabilities": {"alwaysMatch": {"goog:chromeOptions": {"args": flags}}}});
        let response =
            send_request(&address, "POST /session", &[], session_request.to_string().as_bytes());
        let session_id = response.assert_status(200)["value"]["sessionId"].as_str().unwrap().into();

        let browser = Self { address, session_id, _driver: driver };
        browser.send_command("url", json!({ "url": url }));
        browser
    }

    fn send_command(&self, endpoint: &str, body: Value) -> Value {
        let method_and_path = format!("POST /session/{}/{endpoint}", self.session_id);
        let response =
            send_request(&self.address, &method_and_path, &[], body.to_string().as_bytes());
        response.assert_status(200)["value"].take()
    }

    fn evaluate_script(&self, expression: &str) -> Value {
        self.send_command(
            "execute/sync",
            json!({"script": format!("return {expression}"), "args": []}),
        )
    }

    #[track_caller]
    fn wait_for_text(&self, text: &str) {
        wait_until(&format!("the page contains {text:?}"), || {
            self.evaluate_script("document.body.innerText").as_str().unwrap().contains(text)
        });
    }

    fn click_button(&self, label: &str) {
        self.evaluate_script(&format!("[...document.querySelectorAll('button')].find((button) => button.textContent === '{label}').click()"));
    }

    fn send_devtools_command(&self, command: &str, parameters: Value) -> Value {
        self.send_command("goog/cdp/execute", json!({"cmd": command, "params": parameters}))
    }

    /// Asserts that the page does not scroll horizontally, and saves a screenshot if enabled.
    fn check_layout(&self, color_scheme: &str, width: u32) {
        self.send_devtools_command(
            "Emulation.setEmulatedMedia",
            json!({"features": [{"name": "prefers-color-scheme", "value": color_scheme}]}),
        );
        self.send_devtools_command(
            "Emulation.setDeviceMetricsOverride",
            json!({"width": width, "height": 600, "deviceScaleFactor": 1, "mobile": false}),
        );
        assert_eq!(self.evaluate_script("document.documentElement.scrollWidth"), width);

        if let Ok(output_directory) = std::env::var("LINA_SCREENSHOTS") {
            let screenshot = self.send_devtools_command(
                "Page.captureScreenshot",
                json!({"captureBeyondViewport": true}),
            );
            let png = BASE64_STANDARD.decode(screenshot["data"].as_str().unwrap()).unwrap();
            std::fs::write(format!("{output_directory}/{color_scheme}-{width}.png"), png).unwrap();
        }
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        send_request(&self.address, &format!("DELETE /session/{}", self.session_id), &[], b"");
    }
}

#[test]
#[ignore = "needs Chromium"]
fn dashboard_shows_stalled_queues_escapes_html_and_replays_dead_letters() {
    let cli = CliFixture::with_config(&format!(
        "target = 'shop'\n[targets.shop]\nbroker = 'file:queue'\n[targets.billing]\nbroker = '{}'\n[agent]\ntoken = '{TOKEN}'",
        create_unreachable_broker_url()
    ));
    cli.run_with_stdin("send invoices --target billing --wait 0s", format_numbers(0..1200))
        .assert_success();
    cli.run_with_stdin("send emails --id welcome-7", HTML_INJECTION).assert_success();
    cli.run("work emails --attempts 1 --idle 300ms -- cat >&2; exit 1").assert_success();
    let agent = Agent::start(&cli);
    let _receiver = ChildProcess::spawn(cli.create_command("receive orders").stdout(Stdio::null()));
    cli.run_checked("send orders first");

    let browser = Browser::open(&format!("http://{}/", agent.address));
    browser.wait_for_text("A token is needed");
    browser.evaluate_script(&format!("document.querySelector('[name=token]').value = '{TOKEN}'"));
    browser.click_button("Open");
    for text in [
        "1 queue stalled",
        "invoices: 1,200 messages waiting",
        "refused",
        "A node is down",
        "emails: 1 dead letter",
    ] {
        browser.wait_for_text(text);
    }

    let min_point_count = if std::env::var("LINA_SCREENSHOTS").is_ok() { 60 } else { 4 };
    wait_until("the chart shows the traffic", || {
        cli.run_with_stdin("send orders", format_numbers(0..rand::random_range(100..900)))
            .assert_success();
        let chart_points = browser.evaluate_script("[...document.querySelector('[data-name$=orders] polyline').points].map((point) => point.y)");
        chart_points.as_array().is_some_and(|y_values| {
            y_values.len() >= min_point_count && y_values.iter().any(|y| y.as_f64() < Some(50.0))
        })
    });

    browser.click_button("Inspect");
    browser.wait_for_text("id welcome-7");
    browser.evaluate_script("document.querySelector('details').open = true");
    assert_eq!(
        browser.evaluate_script("document.querySelector('pre').textContent"),
        HTML_INJECTION
    );
    assert_eq!(
        browser.evaluate_script("[document.images.length, document.title]"),
        json!([0, "Lina: 1 queue stalled"])
    );

    for (color_scheme, width) in [("light", 1200), ("dark", 1200), ("light", 375), ("dark", 375)] {
        browser.check_layout(color_scheme, width);
    }
    assert_eq!(browser.evaluate_script("performance.getEntriesByType('resource').every(({name}) => name.startsWith(location.origin))"), true);

    browser.click_button("Replay");
    browser.wait_for_text("Replayed 1 message.");
    assert_eq!(cli.run_checked("receive emails --count 1").trim(), HTML_INJECTION);
}
