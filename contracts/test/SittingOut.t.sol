// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

import {Federation as F} from "../Federation.sol";
import {Harness} from "./Harness.sol";

contract SittingOutTest is Harness {
    function setUp() external {
        _begin(9);
    }

    function testNobodyWaitsForItUntilTheNextRound() external {
        _submit(A, 1);
        _submit(B, 1);
        VM.expectEmit();
        emit F.SatOut(1, C);
        VM.expectEmit();
        emit F.RoundClosed(1);
        _sitOut(C, 1);
        _finalize(_result(1));
        _submit(A, 2);
        _submit(B, 2);
        _isAt(F.Phase.Open, 2);
        _submit(C, 2);
        _isAt(F.Phase.Closed, 2);
    }

    function testAPeerAnswersOnce() external {
        _sitOut(A, 1);
        _submit(B, 1);
        _refused(F.AlreadyAnswered.selector, abi.encode(A));
        _sitOut(A, 1);
        _refused(F.AlreadyAnswered.selector, abi.encode(A));
        _submit(A, 1);
        _refused(F.AlreadyAnswered.selector, abi.encode(B));
        _sitOut(B, 1);
        _refused(F.WrongRound.selector, abi.encode(2, 1));
        _sitOut(C, 2);
        _refused(F.WrongStatus.selector, abi.encode(D, F.Status.Unknown));
        _sitOut(D, 1);
    }

    function testLeavingAndComingBackGivesNoSecondAnswer() external {
        _sitOut(A, 1);
        _leave(A);
        fed.reinstate(A);
        _join(A, 0);
        _refused(F.AlreadyAnswered.selector, abi.encode(A));
        _sitOut(A, 1);
        VM.assertEq(_state().awaited, uint256(2), "awaited");
    }

    function testItCanBeNeitherScoredNorPenalised() external {
        _submit(A, 1);
        _submit(B, 1);
        _sitOut(C, 1);
        F.Result memory result = _penalised(1, C, true);
        bytes[] memory signatures = _quorum(result);
        _refused(F.DidNotSubmit.selector, abi.encode(C));
        fed.finalize(result, signatures);
    }

    function testOneAloneCannotCloseARoundThatOthersMiss() external {
        _sitOut(A, 1);
        _wait(DEADLINE_S);
        _refused(F.TooFewPeers.selector, abi.encode(1, 2));
        fed.closeRound(1);
    }

    function testThreeRoundsThatAllSitOutEndTheFederation() external {
        for (uint32 round = 1; round < 4; ++round) {
            _sitOut(A, round);
            _sitOut(B, round);
            _sitOut(C, round);
            F.Result memory result = _result(round);
            result.model = fed.model();
            _finalize(result);
        }
        _isAt(F.Phase.Ended, 3);
        _withdraw(A);
        VM.assertEq(A.balance, uint256(STAKE), "stake");
    }
}
