//! Builds the router, and generates the OpenAPI document from its routes.
//!
//! The doc comments of handlers and schema types are the document's descriptions. `operation_id`
//! and `#[schema(as = ..)]` pin the names that generated clients depend on.

mod dead;
mod message_input;
mod params;
mod receive;
mod send;
mod send_all;
mod status;

use std::sync::Arc;

use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router};
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{Content, Ref, ResponseBuilder};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::{Agent, ApiError, dashboard};

/// No further message is added to a response once it has reached this size.
pub const RESPONSE_SOFT_LIMIT_BYTES: usize = 4 << 20;

type AgentState = axum::extract::State<Arc<Agent>>;

#[derive(OpenApi)]
#[openapi(
    info(title = "Lina agent", description = "Reliable messaging over HTTP."),
    components(schemas(ApiError))
)]
struct ApiDocument;

pub fn create_router(agent: Arc<Agent>) -> Router {
    let (router, mut document) = OpenApiRouter::with_openapi(ApiDocument::openapi())
        .routes(routes!(send::send_messages))
        .routes(routes!(send_all::send_requests))
        .routes(routes!(receive::receive_messages))
        .routes(routes!(receive::ack_leases))
        .routes(routes!(receive::fail_leases))
        .routes(routes!(receive::extend_leases))
        .routes(routes!(dead::list_dead_letters))
        .routes(routes!(dead::replay_dead_letters))
        .routes(routes!(status::get_status))
        .routes(routes!(status::get_queue_status))
        .routes(routes!(status::get_rings))
        .routes(routes!(status::check_health))
        .routes(routes!(status::get_metrics))
        .split_for_parts();
    add_error_responses(&mut document);
    add_security_scheme(&mut document);

    let document = Arc::new(document);
    router
        .route("/openapi.json", get(async move || Json(serde_json::json!(*document))))
        .merge(dashboard::create_router())
        .fallback(async || ApiError::not_found("unknown path; /openapi.json lists the paths"))
        .method_not_allowed_fallback(async || {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "the method is not allowed for this path")
        })
        .with_state(agent)
}

fn add_error_responses(document: &mut utoipa::openapi::OpenApi) {
    let error_responses = [
        ("4XX", "The request is invalid or not authorized."),
        ("502", "The broker rejected the operation."),
        (
            "503",
            "The spool is full, the broker is unreachable or the agent is stopping. See Retry-After.",
        ),
    ];
    let paths = document.paths.paths.values_mut();
    for operation in paths.flat_map(|path| [&mut path.get, &mut path.post]).flatten() {
        for (status, description) in error_responses {
            let content = Content::new(Some(Ref::from_schema_name("Problem")));
            let response = ResponseBuilder::new()
                .description(description)
                .content("application/json", content);
            operation.responses.responses.insert(status.into(), response.into());
        }
    }
}

/// Declares the bearer token. The empty requirement marks it as optional.
fn add_security_scheme(document: &mut utoipa::openapi::OpenApi) {
    let scheme = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", scheme);
    document.security =
        Some(vec![SecurityRequirement::default(), SecurityRequirement::new("token", [""; 0])]);
}
