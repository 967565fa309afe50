/* One UCX worker that sends or receives a single message, for ctypes. Each call gives a status. */
#include <string.h>
#include <ucp/api/ucp.h>

static ucp_worker_h worker;

int start(char* address, size_t* length) {
  ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
  ucp_worker_params_t defaults = {0};
  ucp_context_h context;
  ucp_address_t* own;
  int status = ucp_init(&features, NULL, &context);
  if (!status) status = ucp_worker_create(context, &defaults, &worker);
  if (!status) status = ucp_worker_get_address(worker, &own, length);
  if (!status) memcpy(address, own, *length);
  return status;
}

static int finish(ucs_status_ptr_t request) {
  if (!UCS_PTR_IS_PTR(request)) return UCS_PTR_STATUS(request);
  while (ucp_request_check_status(request) == UCS_INPROGRESS) ucp_worker_progress(worker);
  return ucp_request_check_status(request);
}

int send_to(const ucp_address_t* address, void* data, size_t nbytes) {
  ucp_ep_params_t peer = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
  ucp_request_param_t defaults = {0};
  ucp_ep_h endpoint;
  int status = ucp_ep_create(worker, &peer, &endpoint);
  return status ? status : finish(ucp_tag_send_sync_nbx(endpoint, data, nbytes, 1, &defaults));
}

int receive(void* data, size_t nbytes) {
  ucp_request_param_t defaults = {0};
  return finish(ucp_tag_recv_nbx(worker, data, nbytes, 1, -1, &defaults));
}

void progress(void) { ucp_worker_progress(worker); }
