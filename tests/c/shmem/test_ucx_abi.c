/* The library declares what it uses of UCX by itself. This compares that with UCX's headers. */
#include <ucp/api/ucp.h>

#include "shmem/transport/ucx_abi.h"
#include "support/check.h"

#define SAME_FIELD(ours, field, theirs, their_field)                                               \
    assert_true(offsetof(ours, field) == offsetof(theirs, their_field) &&                          \
                sizeof(__typeof__(((ours *)0)->field)) ==                                          \
                    sizeof(__typeof__(((theirs *)0)->their_field)) &&                              \
                sizeof(theirs) <= sizeof(ucx_params))

static void fields_lie_in_the_same_places(void **state)
{
    (void)state;
    assert_int_equal(sizeof(ucx_status), sizeof(ucs_status_t));
    SAME_FIELD(ucx_context_params, features, ucp_params_t, features);
    SAME_FIELD(ucx_worker_params, thread_mode, ucp_worker_params_t, thread_mode);
    SAME_FIELD(ucx_endpoint_params, address, ucp_ep_params_t, address);
    SAME_FIELD(ucx_endpoint_params, error_mode, ucp_ep_params_t, err_mode);
    SAME_FIELD(ucx_endpoint_params, on_error, ucp_ep_params_t, err_handler.cb);
    SAME_FIELD(ucx_endpoint_params, argument, ucp_ep_params_t, err_handler.arg);
    SAME_FIELD(ucx_handler_params, id, ucp_am_handler_param_t, id);
    SAME_FIELD(ucx_handler_params, flags, ucp_am_handler_param_t, flags);
    SAME_FIELD(ucx_handler_params, on_message, ucp_am_handler_param_t, cb);
    SAME_FIELD(ucx_handler_params, argument, ucp_am_handler_param_t, arg);
    SAME_FIELD(ucx_request_params, mask, ucp_request_param_t, op_attr_mask);
    SAME_FIELD(ucx_request_params, flags, ucp_request_param_t, flags);
    assert_int_equal(offsetof(ucp_am_recv_param_t, recv_attr), 0);
}

static void constants_are_the_same(void **state)
{
    (void)state;
    static const int pairs[][2] = {
        {UCX_OK, UCS_OK},
        {UCX_IN_PROGRESS, UCS_INPROGRESS},
        {UCX_BUSY, UCS_ERR_BUSY},
        {UCX_LAST_ERROR, UCS_ERR_LAST},
        {UCX_CONTEXT_HAS_FEATURES, UCP_PARAM_FIELD_FEATURES},
        {UCX_FEATURE_WAKEUP, UCP_FEATURE_WAKEUP},
        {UCX_FEATURE_MESSAGES, UCP_FEATURE_AM},
        {UCX_WORKER_HAS_THREAD_MODE, UCP_WORKER_PARAM_FIELD_THREAD_MODE},
        {UCX_THREADS_SERIALIZED, UCS_THREAD_MODE_SERIALIZED},
        {UCX_ENDPOINT_HAS_ADDRESS, UCP_EP_PARAM_FIELD_REMOTE_ADDRESS},
        {UCX_ENDPOINT_HAS_ERROR_MODE, UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE},
        {UCX_ENDPOINT_HAS_ERROR_HANDLER, UCP_EP_PARAM_FIELD_ERR_HANDLER},
        {UCX_REPORT_PEER_ERRORS, UCP_ERR_HANDLING_MODE_PEER},
        {UCX_CLOSE_BY_FORCE, UCP_EP_CLOSE_FLAG_FORCE},
        {UCX_HANDLER_HAS_ALL, UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                                  UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG},
        {UCX_WHOLE_MESSAGES, UCP_AM_FLAG_WHOLE_MSG},
        {UCX_RECEIVED_RENDEZVOUS, UCP_AM_RECV_ATTR_FLAG_RNDV},
        {UCX_REQUEST_HAS_FLAGS, UCP_OP_ATTR_FIELD_FLAGS},
        {UCX_SEND_FOR_REPLY, UCP_AM_SEND_FLAG_REPLY},
        {UCX_SEND_EAGERLY, UCP_AM_SEND_FLAG_EAGER},
    };
    for (size_t i = 0; i < COUNT_OF(pairs); i++)
        assert_int_equal(pairs[i][0], pairs[i][1]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(fields_lie_in_the_same_places),
        cmocka_unit_test(constants_are_the_same),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
