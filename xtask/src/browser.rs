//! Runs the wgpu backend's checks on WebGPU, in headless Chromium.

use std::fs::{self, File};
use std::path::Path;
use std::process::Child;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use tiny_http::{Header, Response, Server};

use crate::setup;
use crate::shell::{Run, cargo, command, programs, target};

/// How long one check may take.
const PATIENCE: Duration = Duration::from_secs(120);
/// One check fills the device. It is a software one, and this is where it runs out.
const MEMORY_KIB: u64 = 4 << 20;
const FLAGS: &str = "--headless --enable-unsafe-webgpu --use-webgpu-adapter=swiftshader \
    --no-first-run --disable-background-networking \
    --disable-component-update --disable-sync --disable-quic";

/// `package` is one of the wgpu backend's crates.
pub fn run(package: &str) -> Result<()> {
    setup::adapter_and_browser()?;
    setup::rustup("target", &["wasm32-unknown-unknown"])?;
    let site = tempfile::tempdir()?;
    let site = site.path();

    // Naming the workspace gives the features that the other tests have, so nothing is built again.
    let others = if package == "pagewell-wgpu-29" { "" } else { "--exclude pagewell-wgpu-29" };
    cargo(&format!("test --locked --workspace {others} --test browser")).run()?;
    let test = format!("test --locked -p {package} --test browser");
    fs::copy(target().join(format!("tmp/{package}-losses.json")), site.join("losses.json"))?;
    let built = programs(&mut cargo(&format!("{test} --no-run --target wasm32-unknown-unknown")))?;
    wasm_bindgen_cli_support::Bindgen::new()
        .input_path(built.get("test_browser").context("cargo built no test")?)
        .out_name("browser")
        .web(true)?
        .emit_start(false)
        .omit_default_module_path(false)
        .generate(site)?;
    fs::write(site.join("index.html"), include_str!("browser.html"))?;

    let server = Server::http("127.0.0.1:0").map_err(|error| anyhow!(error))?;
    let log = site.join("chromium.log");
    let mut chromium = command("sh", "-c");
    chromium.arg(format!("ulimit -d {MEMORY_KIB} && exec chromium {FLAGS} \"$@\"")).arg("sh");
    // Chromium's sandbox does not start for root.
    chromium.args(setup::is_root().then_some("--no-sandbox"));
    chromium.arg(format!("--user-data-dir={}", site.join("profile").display()));
    chromium.arg(format!("http://{}/index.html", server.server_addr()));
    let _running =
        KillOnDrop(chromium.stderr(File::create(&log)?).spawn().context("cannot start chromium")?);
    serve(&server, site)
        .inspect_err(|_| eprintln!("{}", fs::read_to_string(log).unwrap_or_default()))
}

struct KillOnDrop(Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Serves the site until the page reports a failure or its end.
fn serve(server: &Server, site: &Path) -> Result<()> {
    let mut check = String::from("loading the page");
    loop {
        let mut request =
            server.recv_timeout(PATIENCE)?.with_context(|| format!("{check} hangs"))?;
        let body = std::io::read_to_string(request.as_reader())?;
        let path = request.url().split('?').next().unwrap_or_default().to_string();
        let media_type = match &*path {
            "/index.html" => "text/html",
            "/browser.js" => "text/javascript",
            "/browser_bg.wasm" => "application/wasm",
            "/losses.json" => "application/json",
            "/failed" => bail!("{check} failed in the browser: {body}"),
            "/done" => {
                println!("{body} checks passed in the browser");
                return Ok(());
            }
            other => {
                if other == "/started" {
                    println!("browser: {body}");
                    check = body;
                }
                request.respond(Response::empty(204))?;
                continue;
            }
        };
        let header = Header::from_bytes("Content-Type", media_type).expect("it is ASCII");
        request
            .respond(Response::from_file(File::open(site.join(&path[1..]))?).with_header(header))?;
    }
}
