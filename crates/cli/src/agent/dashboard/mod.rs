//! Serves the dashboard's static assets.

use axum::Router;
use axum::http::header::{CONTENT_SECURITY_POLICY, CONTENT_TYPE};
use axum::routing::get;

/// Prevents the page from loading resources from other origins, and from parsing strings as HTML.
const SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

struct Asset {
    path: &'static str,
    content_type: &'static str,
    content: &'static str,
}

const ASSETS: [Asset; 3] = [
    Asset {
        path: "/",
        content_type: "text/html; charset=utf-8",
        content: include_str!("index.html"),
    },
    Asset {
        path: "/dashboard.css",
        content_type: "text/css; charset=utf-8",
        content: include_str!("dashboard.css"),
    },
    Asset {
        path: "/dashboard.js",
        content_type: "text/javascript; charset=utf-8",
        content: include_str!("dashboard.js"),
    },
];

pub fn is_asset_path(path: &str) -> bool {
    ASSETS.iter().any(|asset| asset.path == path)
}

pub fn create_router<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let mut router = Router::new();
    for asset in ASSETS {
        let headers =
            [(CONTENT_TYPE, asset.content_type), (CONTENT_SECURITY_POLICY, SECURITY_POLICY)];
        router = router.route(asset.path, get((headers, asset.content)));
    }
    router
}
